// The hold-out's card. It asks for its own figures, so that the overview never waits for them.

import { changed } from "./address.js";
import { get } from "./api.js";
import { h, show } from "./dom.js";
import { whole } from "./format.js";
import { card, nothing, table } from "./parts.js";

const PAUSE_FACTOR = 10;

export function holdoutCard() {
  const [aside, body] = [h("span.soft.small"), h("div", { id: "holdout" })];
  const element = card(["Hold-out", aside], body);
  element.hidden = true;
  let asked = { key: null, againAt: 0 };

  function draw(data) {
    element.hidden = data.holdout === null;
    const counts = data.holdout?.conversations;
    aside.textContent = counts ? `${whole(counts.held_out)} held out · ${whole(counts.compacted)} compacted` : "";
    show(body, data, ({ holdout, view, problem }) => (holdout ? comparison(holdout, view) : nothing(problem ?? "Comparing…")));
  }

  async function update(isUsed, scope, view) {
    const [key, started] = [JSON.stringify([isUsed, scope]), performance.now()];
    if (key === asked.key && started < asked.againAt) return;
    if (key !== asked.key) draw(isUsed && !element.hidden ? {} : { holdout: null });
    const mine = { key, againAt: Infinity };
    asked = mine;
    if (!isUsed) return;
    const data = await get("holdout", scope).catch((fault) => ({ problem: fault.message }));
    mine.againAt = performance.now() + (data.problem ? 0 : PAUSE_FACTOR * (performance.now() - started));
    if (mine === asked) draw({ ...data, view });
  }

  return { element, update };
}

function comparison({ verdict, headline, measures, notes }, view) {
  const isAllTime = view.since === "all" && !view.until;
  const wider = !isAllTime && ["too_early", "unclear"].includes(verdict) && h("a", { href: changed({ since: "all", until: "" }) }, "Compare over all time");
  return [
    h("p.verdict", {}, headline, " ", wider),
    verdict !== "too_early" && table("Held-out and compacted conversations", [
      ["Measure", ({ words }) => words.title, "main"],
      ["Held out", ({ words }) => words.held_out, "number"],
      ["Compacted", ({ words }) => words.compacted, "number"],
      ["With compaction", (one) => h(`${one.better === null ? "span" : "b"}.${tone(one)}`, {}, one.words.finding), "last"],
      ["Likely range", (one) => one.words.range && h("span.likely", {}, bar(one), one.words.range), "soft"],
    ], measures),
    h("ul.notes.soft.small", {}, notes.map((note) => h("li", {}, note))),
  ];
}

const tone = ({ better }) => (better === null ? "soft" : better ? "good" : "bad");

/** The range beside a line that stands for no difference. Costs and calls share a scale of 100% either way. */
function bar(measure) {
  const { unit, low, high } = measure;
  const reach = ["usd", "calls"].includes(unit) ? 1 : 1.25 * Math.max(-low, high) || 1;
  const [left, right] = [low, high].map((end) => 50 + 50 * Math.min(1, end / reach));
  return h(`span.range.${tone(measure)}`, { "aria-hidden": "true" }, h("span", { style: { left: `${left}%`, width: `${right - left}%` } }));
}
