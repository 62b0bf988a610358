// The list of events.

import { h } from "./dom.js";
import { dollars, percent, short, when, words } from "./format.js";
import { conversationLink, nothing } from "./parts.js";

const shrunk = ({ method, reason, tokens_before, tokens_after }) =>
  [tokens_before && `${short(tokens_before)} → ${short(tokens_after)} tokens`, method, reason].filter(Boolean).join(" · ");
const spent = ({ budget, subject, spent_usd, limit_usd }, { conversation }) =>
  `${budget}${subject && subject !== conversation ? ` (${subject})` : ""}: ${dollars(Number(spent_usd), Number(limit_usd))} of ${dollars(Number(limit_usd))}`;

const whom = ({ per, subject }) => (per === "total" ? "All calls" : `The ${words(per)} ${subject}`);

// Each gives a title, a tone and a line of detail.
const EVENTS = {
  compaction_done: (detail) => [detail.shadow ? "Would compact" : "Compacted", "good", shrunk(detail)],
  compaction_fallback: (detail) => ["Compaction fell back", "warn", shrunk(detail)],
  threshold_unmet: ({ reason }) => ["Over the threshold", "warn", reason],
  budget_warning: (detail, event) => ["Budget warning", "warn", spent(detail, event)],
  budget_reached: (detail, event) => ["Budget reached", "bad", spent(detail, event)],
  stopped: (detail) => ["Stopped", "bad", whom(detail)],
  resumed: (detail) => ["Resumed", "good", whom(detail)],
  caller_changed: ({ advice }) => ["The credential changed", "warn", advice],
  loop: ({ tools, times }) => ["Loop", "warn", `${tools.join(", ") || "Tool calls"}: the same result ${times} times`],
  spend_rate: ({ spent_usd, seconds }) => [
    "Spending fast",
    "warn",
    `${dollars(Number(spent_usd))} in ${seconds % 60 ? `${seconds} s` : `${seconds / 60} min`}`,
  ],
  context_level: ({ level, tokens, window_tokens }) => [
    `Context ${level}`,
    { warning: "warn", critical: "bad" }[level] ?? "",
    `Its own history is ${short(tokens)} tokens, ${percent(tokens / window_tokens)} of the window`,
  ],
};

/** Events as plain data for `show`, so that they are redrawn only when their text changes. */
export const eventRows = (events, nowMs) =>
  events.items.map((event) => ({ ...event, when: when(event.at_ms, nowMs) }));

export function eventList(rows, { linked }) {
  if (!rows.length) return nothing("No events.");
  return h("ul.events", {}, rows.map((event) => {
    const [title, tone, detail] = EVENTS[event.kind]?.(event.detail, event) ?? [words(event.kind), "", ""];
    return h("li.item", {},
      h(`span.dot.${tone}`),
      h("div", {},
        h("div.line", {}, h("b", {}, title), h("time.soft", {}, event.when)),
        linked && event.conversation && h("div.small", {}, conversationLink(event)),
        h("div.soft.small.wrap", {}, detail)));
  }));
}
