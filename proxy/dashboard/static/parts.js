// Pieces that both pages use.

import { h } from "./dom.js";
import { ago, count, dollars, moment, percent, short, whole, words } from "./format.js";

export const linkTo = (name) => `#/conversation?${new URLSearchParams({ name })}`;

export function card(title, ...children) {
  const [heading, ...aside] = [title].flat();
  return h("section.card", {}, h("header", {}, h("h2", {}, heading), aside), children);
}

export const nothing = (text) => h("p.nothing", {}, text);
export const label = (text) => (text ? h("bdi.cut", { title: text }, text) : h("span.soft", {}, "(none)"));
export const chip = (text, tone = "") => h(`span.chip.${tone}`, {}, h("bdi.cut", { title: text }, text));
export const more = (onclick) => h("button.quiet.more", { type: "button", onclick }, "Show more");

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

/** A column is [heading, cell(row), classes]. */
export function table(name, columns, rows) {
  const head = columns.map(([heading, , classes = ""]) => h(`th.${classes}`, { scope: "col" }, heading));
  const line = (row) => h("tr", {}, columns.map(([, cell, classes = ""]) => h(`td.${classes}`, {}, cell(row))));
  return h("div.scroll", {}, h("table", { "aria-label": name }, h("thead", {}, h("tr", {}, head)), h("tbody", {}, rows.map(line))));
}

const figure = (key, name, value, remark) =>
  h("div.figure", {}, h("dt", {}, name), h("dd.value", { "data-figure": key }, value), h("dd.soft", {}, remark));

export function figures(totals) {
  const { cost_usd, saved_usd, shadow_saved_usd, calls, errors, refused } = totals;
  const share = percent(Math.abs(saved_usd) / (cost_usd + saved_usd));
  const verdict = `${share} ${saved_usd < 0 ? "above" : "below"} the uncompacted cost`;
  const saved = shadow_saved_usd && !saved_usd
    ? figure("shadow", "Would have saved", savings(shadow_saved_usd, cost_usd), "in shadow mode")
    : figure("saved", "Net savings", savings(saved_usd, cost_usd), saved_usd ? verdict : "against the cached original");
  return [
    h("dl.card.figures", {},
      figure("cost", "Spend", cost(totals), `${dollars(totals.summary_usd, cost_usd)} of it on summaries`),
      saved,
      figure("cache", "Cache hit rate", percent(totals.cache_hit_rate), `of ${short(totals.input_tokens)} input tokens`),
      figure("calls", "Calls", whole(calls), count(totals.compactions, "compaction")),
      figure("errors", "Errors", h(`span.${errors ? "bad" : ""}`, {}, whole(errors)),
        refused ? `${whole(refused)} more refused by a budget or a stop` : errors ? `${((100 * errors) / calls).toFixed(1)}% of calls` : "no call failed")),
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

const shrunk = ({ method, reason, tokens_before, tokens_after }) =>
  [tokens_before && `${short(tokens_before)} → ${short(tokens_after)} tokens`, method, reason].filter(Boolean).join(" · ");
const spent = ({ budget, subject, spent_usd, limit_usd }) =>
  `${budget}${subject ? ` (${subject})` : ""}: ${dollars(Number(spent_usd), Number(limit_usd))} of ${dollars(Number(limit_usd))}`;

// Each gives a title, a tone and a line of detail.
const EVENTS = {
  compaction_done: (detail) => [detail.shadow ? "Would compact" : "Compacted", "good", shrunk(detail)],
  compaction_fallback: (detail) => ["Compaction fell back", "warn", shrunk(detail)],
  budget_warning: (detail) => ["Budget warning", "warn", spent(detail)],
  budget_reached: (detail) => ["Budget reached", "bad", spent(detail)],
  caller_changed: ({ advice }) => ["The credential changed", "warn", advice],
  loop: ({ tools, times }) => ["Loop", "warn", `${tools.join(", ")}: the same result ${times} times`],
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
  events.items.map((event) => ({ ...event, when: ago(event.at_ms, nowMs) }));

export function eventList(rows, { linked }) {
  if (!rows.length) return nothing("No events.");
  return h("ul.events", {}, rows.map((event) => {
    const [title, tone, detail] = EVENTS[event.kind]?.(event.detail) ?? [words(event.kind), "", ""];
    return h("li", {},
      h(`span.dot.${tone}`),
      h("div", {},
        h("div.line", {},
          h("b", {}, title),
          linked && event.conversation && h("a.cut", { href: linkTo(event.conversation) }, label(event.conversation)),
          h("time.soft", { title: moment(event.at_ms) }, event.when)),
        h(`div.soft.small.${event.detail.advice ? "wrap" : "cut"}`, { title: detail }, detail)));
  }));
}
