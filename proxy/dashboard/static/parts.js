// Pieces that both pages use.

import { changed, linkTo } from "./address.js";
import { h } from "./dom.js";
import { count, dollars, percent, short, smallPercent, whole } from "./format.js";

export function card(title, ...children) {
  const [heading, ...aside] = [title].flat();
  return h("section.card", {}, h("header", {}, h("h2", {}, heading), aside), children);
}

export const nothing = (text) => h("p.nothing", {}, text);
export const label = (text) => (text ? h("bdi.wrap", {}, text) : h("span.soft", {}, "(none)"));
export const chip = (text, tone = "") => h(`bdi.chip.${tone}`, {}, text);
export const conversationLink = ({ conversation, title }) => h("a", { href: linkTo(conversation) }, label(title || conversation));

export function more(extend) {
  const onclick = ({ currentTarget }) => {
    currentTarget.dataset.pressed = "true";
    extend();
  };
  return h("button.quiet.more", { type: "button", onclick }, "Show more");
}

export const meter = (share, tone = "") =>
  h(`div.meter.${tone}`, {}, h("div", { style: { width: `${Math.min(1, share || 0) * 100}%` } }));

/** `~` marks a cost that holds estimates, `+` one that leaves out calls with no price, and `*` list prices on a plan. */
export function cost({ cost_usd, estimated_calls, unpriced_calls, subscription_calls }, partOf) {
  const unpriced = `Leaves out ${count(unpriced_calls, "call")} with no known price, wholly or in part`;
  if (unpriced_calls && !cost_usd) return h("abbr", { title: unpriced }, "unknown");
  return [
    estimated_calls > 0 && h("abbr", { title: `The usage of ${count(estimated_calls, "call")} is estimated` }, "~"),
    dollars(cost_usd, partOf),
    unpriced_calls > 0 && h("abbr", { title: unpriced }, "+"),
    subscription_calls > 0 && h("abbr", { title: `List-price equivalent for ${count(subscription_calls, "call")} on a subscription` }, "*"),
  ];
}

export const savings = (amount, partOf) =>
  h(`span.${amount > 0 ? "good" : amount < 0 ? "bad" : "soft"}`, {}, dollars(amount, partOf));

/** A column is [heading, cell(row), classes]. On a narrow screen a row wraps, and its cells carry their headings. */
export function table(name, columns, rows) {
  const head = columns.map(([heading, , classes = ""]) => h(`th.${classes}`, { scope: "col" }, heading));
  const line = (row) => h("tr.item", {}, columns.map(([heading, cell, classes = ""]) => h(`td.${classes}`, { "data-heading": heading }, cell(row))));
  return h("div.scroll", {}, h("table", { "aria-label": name }, h("thead", {}, h("tr", {}, head)), h("tbody", {}, rows.map(line))));
}

const figure = (key, name, value, remark) =>
  h("div.figure", {}, h("dt", {}, name), h("dd.value", { "data-figure": key }, value), h("dd.soft", {}, remark));

export function figures({ totals, listsFailures }) {
  const { cost_usd, saved_usd, shadow_saved_usd, calls, errors, refused } = totals;
  const share = smallPercent(Math.abs(saved_usd) / (cost_usd + saved_usd));
  const verdict = `${share} ${saved_usd < 0 ? "above" : "below"} the uncompacted cost`;
  const saved = shadow_saved_usd && !saved_usd
    ? figure("shadow", "Would have saved", savings(shadow_saved_usd, cost_usd), "in shadow mode")
    : figure("saved", "Net savings", savings(saved_usd, cost_usd), saved_usd ? verdict : "against the cached original");
  const toggle = { href: changed({ failed: listsFailures ? "" : "1" }), "data-key": "failed", "aria-expanded": String(listsFailures) };
  const errorNotes = [
    refused > 0 && `${whole(refused)} refused by a budget or stop · `,
    errors + refused > 0 && h("a", toggle, listsFailures ? "Hide the list" : `List ${errors + refused === 1 ? "it" : "them"}`),
    !errors && !refused && "no call failed",
  ];
  return [
    h("dl.card.figures", {},
      figure("cost", "Spend", cost(totals), `${dollars(totals.summary_usd, cost_usd)} of it on summaries`),
      saved,
      figure("cache", "Cache hit rate", percent(totals.cache_hit_rate), `of ${short(totals.input_tokens)} input tokens`),
      figure("calls", "Calls", whole(calls), count(totals.compactions, "compaction")),
      figure("errors", "Errors", h(`span.${errors ? "bad" : ""}`, {}, whole(errors)), errorNotes)),
    caveats(totals),
  ];
}

function caveats({ estimated_calls, unpriced_calls, subscription_calls, saved_usd, shadow_saved_usd }) {
  const lines = [
    estimated_calls > 0 && ["~", ` Estimated: the provider reported no usage for ${count(estimated_calls, "call")}.`],
    unpriced_calls > 0 && ["+", ` Unpriced: the spend leaves out ${count(unpriced_calls, "call")} with no known price, wholly or in part.`],
    subscription_calls > 0 && ["*", ` On a plan: costs and savings of ${count(subscription_calls, "call")} are list-price equivalents, not charges.`],
    shadow_saved_usd !== 0 && saved_usd !== 0 && ["", `Calls in shadow mode would have saved ${dollars(shadow_saved_usd)}.`],
  ].filter(Boolean);
  return lines.length > 0 && h("p.caveats", {}, lines.map(([mark, text]) => h("span", {}, h("b", {}, mark), text)));
}
