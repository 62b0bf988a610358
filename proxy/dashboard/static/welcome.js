// The first steps, for a ledger without calls.

import { h } from "./dom.js";

const KEY = "YOUR_PLEAT_KEY";

/** `clientKey` says for each vendor where a key of `client_keys` goes: "api_key", "header", or null for nowhere. */
export function welcome(clientKey) {
  const origin = new URL("..", location.href).href.slice(0, -1);
  const step = (text, ...lines) => [h("p.soft", {}, text), h("pre", { tabindex: 0 }, lines.filter(Boolean).join("\n"))];
  const { openai, anthropic } = clientKey;
  return h("section.card.alone", {},
    h("h1", {}, "Waiting for the first call"),
    h("p", {}, "Point an agent at Pleat and run it as usual. Its spend appears here as it happens."),
    openai && h("p", {}, "Every call needs one of the ", h("code", {}, "client_keys"), ` in Pleat's settings. Put it in place of ${KEY}.`),
    step("Claude Code, Codex, opencode and pi, once, where Pleat runs:", "pleat connect claude    # or codex, opencode, pi"),
    step("Cline:", `cline auth -p openai-compatible -k ${openai === "api_key" ? KEY : "KEY"} -m MODEL -b ${origin}/v1`),
    step("Gemini CLI:", "pleat run -- gemini"),
    step("Your own agent, and others that use OpenAI's API:", `export OPENAI_BASE_URL=${origin}/v1`, openai === "api_key" && `export OPENAI_API_KEY=${KEY}`),
    openai === "header" && step("They keep their own API key, and must add Pleat's as the header x-pleat-key. With OpenAI's Python library:",
      `OpenAI(default_headers={"x-pleat-key": "${KEY}"})`),
    step("Those that use Anthropic's:", `export ANTHROPIC_BASE_URL=${origin}`,
      anthropic === "api_key" && `export ANTHROPIC_API_KEY=${KEY}`,
      anthropic === "header" && `export ANTHROPIC_CUSTOM_HEADERS="x-pleat-key: ${KEY}"`),
    step("To tell agents apart, put a tag in the URL:", `export OPENAI_BASE_URL=${origin}/t/nightly/v1`),
    step("No agent at hand? This simulates one, with a dashboard of its own, and needs no key:", "pleat demo"));
}
