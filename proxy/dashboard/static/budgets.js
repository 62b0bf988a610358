// The budgets, and the quotas of subscriptions.

import { h } from "./dom.js";
import { count, dollars, moment, smallPercent, words } from "./format.js";
import { conversationLink, label, meter, nothing } from "./parts.js";

const TONES = { ok: "good", warning: "warn", reached: "bad" };
const PERIOD_WORDS = { day: " a day", week: " a week", month: " a month", lifetime: "" };
const PLANS = { claude: "Claude", chatgpt: "ChatGPT" };
const WINDOW_UNITS = { d: "day", h: "hour", m: "minute" };
const NAMED_IN_ALERT = 3;

function subjectLink({ per }, { subject, title }) {
  if (per === "total") return "All calls";
  return per === "conversation" ? conversationLink({ conversation: subject, title }) : subject ? label(subject) : "an end user";
}

/** Only what is used up is rounded to 100%. */
const used = (share, state) =>
  h(`b.${state === "ok" ? "soft" : TONES[state]}`, {}, smallPercent(state === "reached" ? share : Math.min(share, 0.99)));

const gauge = (name, share, state, amount) => h("div.budget.item", {},
  h("span", {}, name), meter(share, TONES[state]), h("span", {}, amount), used(share, state));

/** `rest(budget)` gives what follows a budget's subjects. */
export function budgetList(budgets, rest) {
  if (!budgets.length) {
    return [nothing("No budget is set. To cap spend, add one to the settings file:"), h("pre", {}, '[budgets.runaway]\nper = "conversation"\nusd = 5')];
  }
  return h("ul.budgets", {}, budgets.map((budget) => {
    const whom = budget.per === "total" ? "in total" : `for each ${words(budget.per)}${budget.only ? ` like ${budget.only}` : ""}`;
    const terms = `${dollars(budget.usd)}${PERIOD_WORDS[budget.period]} ${whom}, then ${budget.action === "log" ? "logs" : "refuses"}`;
    const named = (each) => [each.live && budget.per !== "total" && h("span.dot.good", { role: "img", "aria-label": "Live" }), subjectLink(budget, each)];
    return h("li", {},
      h("div.wrap", {}, h("b", {}, budget.name), " ", h("span.soft.small", {}, terms, budget.since_ms > 0 && ` · since ${moment(budget.since_ms)}`)),
      budget.subjects.length === 0 && h("div.soft.small", {}, "Nothing spent yet."),
      budget.subjects.map((each) => gauge(named(each), each.spent_usd / budget.usd, each.state, dollars(each.spent_usd, budget.usd))),
      rest(budget));
  }));
}

export const budgetAlerts = (budgets) => budgets.filter(({ blocked }) => blocked.length).map((budget) => h("p.notice.bad", {},
  h("b", {}, `The budget “${budget.name}” is used up`),
  budget.per !== "total" && budget.blocked.slice(0, NAMED_IN_ALERT).map((each, index) => [index ? ", " : " by ", subjectLink(budget, each)]),
  budget.blocked.length > NAMED_IN_ALERT && " and more",
  budget.blocked.length === 1 ? `: ${dollars(budget.blocked[0].spent_usd)} of ${dollars(budget.usd)}. ` : ". ",
  budget.action === "refuse" ? "Further calls are refused." : "Calls still go through."));

export const quotaList = (quotas) => h("ul.budgets", {}, quotas.map(quotaRow));

function quotaRow({ plan, window, used_share, resets_at_ms, caller, at_ms }) {
  const state = used_share >= 1 ? "reached" : used_share >= 0.8 ? "warning" : "ok";
  const length = count(parseInt(window, 10), WINDOW_UNITS[window.at(-1)]);
  return h("li.item.quota", {},
    h("div.line", {}, h("span", {}, h("strong", {}, PLANS[plan] ?? plan), ` · ${length}`), h("span.used", {}, used(used_share, state), " used")),
    meter(used_share, TONES[state]),
    h("div.soft.small.wrap", {}, resets_at_ms && `Resets ${moment(resets_at_ms)}. `, `As of ${moment(at_ms)}, for `, h("bdi", {}, caller)));
}
