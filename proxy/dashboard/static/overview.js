// The first page: what was spent and saved in a period, and by whom.

import { get, list } from "./api.js";
import { chart } from "./chart.js";
import { h, show } from "./dom.js";
import { ago, axisDollars, clock, count, day, dollars, duration, moment, percent, seconds, short, whole } from "./format.js";
import { card, chip, cost, eventList, eventRows, figures, label, linkTo, meter, more, nothing, savings, table } from "./parts.js";

const PERIODS = { "1h": "1 hour", today: "Today", "24h": "24 hours", "7d": "7 days", "30d": "30 days", all: "All" };
const ORDERS = { cost: "Costliest", recent: "Latest" };
const GROUPS = ["model", "tag", "caller"];
const [HOUR_MS, DAY_MS] = [3_600_000, 86_400_000];

/** The address of the overview as it was last seen, for the way back to it. */
export let overviewLink = "#/";

export function overviewPage(refresh) {
  const wanted = { conversations: 8, events: 5, model: 0, tag: 0, caller: 0 };
  const extend = (name) => more(() => { wanted[name] += 25; refresh(); });
  const names = ["periods", "alerts", "figures", "step", "orders", "conversations", "budgets", "events", "welcome", ...GROUPS];
  const slots = Object.fromEntries(names.map((name) => [name, h("div", { id: name })]));
  const spend = chart("Spend over time", 230);
  const spendCard = card(["Spend over time", slots.step], spend.element);
  const content = h("div.stack", { hidden: true },
    slots.alerts, slots.figures, spendCard,
    card(["Conversations", slots.orders], slots.conversations),
    h("div.columns.three", {}, GROUPS.map((group) => card(`By ${group}`, slots[group]))),
    h("div.columns", {}, card("Budgets", slots.budgets), card("Events", slots.events)));
  const heading = h("div.heading", {}, h("h1", {}, "Overview"), slots.periods);
  document.title = "Pleat";

  async function load(parameters) {
    const view = { since: "24h", order: "cost", ...parameters };
    overviewLink = location.hash || "#/";
    show(slots.periods, view, periodPicker);
    show(slots.orders, view, () => choices("Order", ORDERS, view.order, (order) => ({ ...view, order })));
    const period = { since: view.since === "all" ? "" : view.since, until: view.until };
    const [overview, conversations, events, ...groups] = await Promise.all([
      get("overview", period),
      list("conversations", { ...period, order: view.order }, wanted.conversations),
      list("events", period, wanted.events),
      ...GROUPS.map((by) => wanted[by] && list("report", { ...period, by }, wanted[by])),
    ]);
    return { overview, conversations, events, groups };
  }

  function draw({ overview, conversations, events, groups }) {
    const { totals, timeline, budgets, now_ms } = overview;
    content.hidden = heading.hidden = overview.empty;
    show(slots.welcome, overview.empty, (empty) => empty && welcome());
    show(slots.alerts, { reached: reachedBudgets(budgets, conversations.items), shadow: overview.shadow, unpriced: overview.unpriced_models }, alerts);
    show(slots.figures, totals, figures);
    spendCard.hidden = !timeline;
    if (timeline) {
      spend.update(spendChart(timeline));
      show(slots.step, timeline.step_ms, (stepMs) => h("span.soft.small", {}, `in steps of ${stepName(stepMs)}`));
    }
    const rows = conversations.items.map((row) => ({ ...row, when: row.last_ms && ago(row.last_ms, now_ms) }));
    show(slots.conversations, [rows, conversations.more], () =>
      [conversationTable(rows), conversations.more && extend("conversations")]);
    GROUPS.forEach((by, index) => {
      const page = groups[index] || { items: overview[`by_${by}`], more: overview.truncated.includes(by) };
      show(slots[by], [page, totals.cost_usd], () => [shares(by, page.items, totals.cost_usd), page.more && extend(by)]);
    });
    show(slots.budgets, budgets, budgetList);
    show(slots.events, [eventRows(events, now_ms), events.more], ([items]) =>
      [eventList(items, { linked: true }), events.more && extend("events")]);
  }

  return { element: h("div", {}, heading, slots.welcome, content), load, draw };
}

const address = (view) => `#/?${new URLSearchParams(Object.entries(view).filter(([, value]) => value))}`;

function choices(name, options, chosen, viewFor) {
  return h("nav.choices", { "aria-label": name }, Object.entries(options).map(([value, text]) =>
    h("a", { href: address(viewFor(value)), "aria-current": value === chosen && "true" }, text)));
}

function periodPicker(view) {
  const custom = Boolean(view.until) || !(view.since in PERIODS);
  const field = (name, text) => h("label", {}, text, h("input", { type: "date", name, value: custom && view[name] }));
  const onsubmit = (event) => {
    event.preventDefault();
    const { since, until } = Object.fromEntries(new FormData(event.target));
    location.hash = address({ ...view, since: since || "all", until });
  };
  const range = `${view.since === "all" ? "…" : view.since} to ${view.until || "now"}`;
  return h("div.periods", {},
    choices("Period", PERIODS, custom ? null : view.since, (since) => ({ ...view, since, until: "" })),
    h("details.dates", {},
      h(`summary.${custom ? "chosen" : ""}`, { "data-key": "dates" }, custom ? range : "Dates"),
      h("form.card", { onsubmit }, field("since", "From"), field("until", "To"), h("button.primary", {}, "Show"))));
}

const stepName = (ms) => (ms >= DAY_MS ? count(ms / DAY_MS, "day") : duration(ms).replace(".0", ""));

function spendChart({ step_ms, edges_ms, cost_usd, saved_usd, calls, errors, models }) {
  const rest = cost_usd.map((total, index) => models.reduce((left, model) => left - model.cost_usd[index], total));
  const series = [
    ...models.map(({ model, cost_usd: values }, index) => ({ name: model || "(none)", tone: `c${index}`, values })),
    { name: "Other models", tone: "neutral", values: rest.map((value) => (value > 5e-10 ? value : 0)) },
    { name: "Saved", tone: "saved", values: saved_usd },
  ];
  const sinceMidnight = edges_ms[0] - new Date(edges_ms[0]).setHours(0, 0, 0, 0);
  const time = step_ms < 60_000 ? seconds : clock;
  return {
    length: cost_usd.length,
    series: series.filter(({ values }) => values.some(Boolean)).map((each) => ({ ...each, shape: "bar" })),
    format: dollars,
    axis: axisDollars,
    strides: step_ms >= DAY_MS ? [1, 2, 7, 14, 28] : step_ms >= HOUR_MS / 4 ? [1, 2, 4, 8, 12, 24, 48] : [1, 2, 5, 10, 20, 30, 60],
    phase: Math.round(sinceMidnight / step_ms),
    tick: (index) => (step_ms >= DAY_MS || time(edges_ms[index]) === "00:00" ? day : time)(edges_ms[index]),
    title(index) {
      const [start, end] = edges_ms.slice(index, index + 2);
      if (step_ms < DAY_MS) return `${day(start)}, ${time(start)} to ${time(end)}`;
      return step_ms > DAY_MS ? `${day(start)} to ${day(end - 1)}` : day(start);
    },
    notes: (index) => [`${dollars(cost_usd[index])} for ${count(calls[index], "call")}`, errors[index] && `${whole(errors[index])} failed`],
  };
}

function conversationTable(rows) {
  if (!rows.length) return nothing("No calls in this period. Try a longer one.");
  const most = Math.max(...rows.map((row) => row.cost_usd));
  const name = (row) => row.conversation === ""
    ? h("span.soft", {}, "Calls outside any conversation")
    : h("div.line", {},
      h("a.name.cut", { href: linkTo(row.conversation) }, label(row.conversation)),
      row.tag && chip(row.tag),
      row.errors > 0 && chip(count(row.errors, "error"), "bad"),
      row.refused > 0 && chip("refused", "bad"));
  const when = (row) => h("span", { title: row.when && moment(row.last_ms) }, row.when === "just now" && h("span.dot.good"), row.when);
  return table("Conversations", [
    ["Conversation", name, "main"],
    ["Model", (row) => row.model && label(row.model), "wide.soft.model"],
    ["Last call", when, "wide.soft"],
    ["Calls", (row) => whole(row.calls), "number.medium"],
    ["Input", (row) => short(row.input_tokens), "number.wide"],
    ["Cached", (row) => percent(row.cache_hit_rate), "number.wide"],
    ["Saved", (row) => savings(row.saved_usd, most), "number.medium"],
    ["Spend", (row) => h("div.spend", {}, meter(row.cost_usd / most), h("b", {}, cost(row, most))), "number"],
  ], rows);
}

function shares(by, rows, total) {
  if (!rows.length) return nothing("No calls in this period.");
  return h("ul.shares", {}, rows.map((row, index) => h("li", {},
    h("div.line", {}, label(row[by]), h("span.soft.small", {}, count(row.calls, "call")), h("b", {}, cost(row, total))),
    meter(row.cost_usd / total, by !== "model" ? "" : index < 6 ? `c${index}` : "neutral"))));
}

const TONES = { ok: "good", warning: "warn", reached: "bad" };
const PERIOD_WORDS = { day: " a day", month: " a month", lifetime: "" };

function budgetList(budgets) {
  if (!budgets.length) {
    return [nothing("No budget is set. To cap spend, add one to the settings file:"), h("pre", {}, '[budgets.runaway]\nper = "conversation"\nusd = 5')];
  }
  return h("ul.budgets", {}, budgets.map((budget) => {
    const whom = budget.per === "total" ? "in total" : `for each ${budget.per}${budget.only ? ` like ${budget.only}` : ""}`;
    const terms = `${dollars(budget.usd)}${PERIOD_WORDS[budget.period]} ${whom}, then ${budget.action === "log" ? "logs" : "refuses"}`;
    return h("li", {},
      h("div.wrap", {}, h("b", {}, budget.name), " ", h("span.soft.small", {}, terms)),
      budget.subjects.length === 0 && h("div.soft.small", {}, "Nothing spent yet."),
      budget.subjects.map(({ subject, spent_usd, state }) => h("div.budget", {},
        subjectLink(budget, subject),
        meter(spent_usd / budget.usd, TONES[state]),
        h("span", {}, dollars(spent_usd, budget.usd)),
        h(`b.${state === "ok" ? "soft" : TONES[state]}`, {}, percent(spent_usd / budget.usd)))));
  }));
}

function subjectLink({ per }, subject) {
  if (per === "total") return h("span", {}, "All calls");
  return per === "conversation" ? h("a.cut", { href: linkTo(subject) }, label(subject)) : label(subject);
}

/** A conversation stays over its cap for ever, so it raises an alert only while it is in view. */
function reachedBudgets(budgets, conversations) {
  const inView = (subject) => conversations.some(({ conversation }) => conversation === subject);
  return budgets.map((budget) => ({
    ...budget,
    subjects: budget.subjects.filter(({ state, subject }) => state === "reached" && (budget.per !== "conversation" || inView(subject))),
  })).filter(({ subjects }) => subjects.length);
}

function alerts({ reached, shadow, unpriced }) {
  return [
    shadow && h("p.notice", {}, h("b", {}, "Shadow mode."), " Requests are forwarded untouched, and Pleat only works out what it would save."),
    unpriced.slice(0, 3).map(({ notice }) => h("p.notice", {}, notice)),
    unpriced.length > 3 && h("p.notice", {}, `No price either: ${unpriced.slice(3).map(({ model }) => model).join(", ")}.`),
    reached.map((budget) => h("p.notice.bad", {},
      h("b", {}, `The budget “${budget.name}” is used up`),
      budget.per !== "total" && [" by ", subjectLink(budget, budget.subjects[0].subject)],
      `: ${dollars(budget.subjects[0].spent_usd)} of ${dollars(budget.usd)}. `,
      budget.action === "refuse" ? "Further calls are refused." : "Calls still go through.")),
  ];
}

function welcome() {
  const base = new URL("..", location.href).href;
  const step = (text, command) => [h("p.soft", {}, text), h("pre", { tabindex: 0 }, command)];
  return h("section.card.alone", {},
    h("h1", {}, "Waiting for the first call"),
    h("p", {}, "Point an agent at Pleat and run it as usual. Its spend appears here as it happens."),
    step("Agents that use OpenAI's API:", `export OPENAI_BASE_URL=${base}v1`),
    step("Claude Code and others that use Anthropic's:", `export ANTHROPIC_BASE_URL=${base.slice(0, -1)}`),
    step("To tell agents apart, put a tag in the URL:", `export OPENAI_BASE_URL=${base}t/nightly/v1`),
    step("No agent at hand? This simulates one, and needs no key:", "pleat demo"));
}
