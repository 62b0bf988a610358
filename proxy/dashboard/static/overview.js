// The first page: what was spent and saved in a period, on what, and why.

import { changed } from "./address.js";
import { get, isWithheld, list } from "./api.js";
import { budgetAlerts, budgetList, quotaList } from "./budgets.js";
import { chart } from "./chart.js";
import { FILTERS, NO_LABEL, choices, filterBar, periodPicker, unfiltered } from "./controls.js";
import { h, show } from "./dom.js";
import { eventList, eventRows } from "./events.js";
import { findingList } from "./findings.js";
import { ZONE, count, dollars, folder, moment, percent, short, when, whole, words } from "./format.js";
import { holdoutCard } from "./holdout.js";
import { card, chip, conversationLink, cost, figures, label, meter, more, nothing, savings, table } from "./parts.js";
import { failureList } from "./rows.js";
import { isStopped, stopButton, stopNotices } from "./stops.js";
import { spendChart, stepName } from "./timeline.js";
import { welcome } from "./welcome.js";

const ORDERS = { cost: "Costliest", recent: "Latest" };
const GROUPS = ["model", "project", "tag", "caller", "end_user"];
const MODELS = { model: "Asked for", billed_model: "Billed" };
const [FIRST_SHARES, FIRST_SUBJECTS, MORE_ROWS, MOST_SUBJECTS] = [6, 4, 25, 1000];

export function overviewPage(refresh) {
  // A group with no length comes with the overview. Budgets have theirs under "budget NAME".
  const wanted = { conversations: 8, events: 5, failures: 5, avoidable: 3, quotas: 4, project: FIRST_SHARES, end_user: FIRST_SHARES };
  const extend = (name, first = FIRST_SHARES) => more(() => {
    wanted[name] = (wanted[name] ?? first) + MORE_ROWS;
    refresh();
  });
  const names = ["covered", "stop", "alerts", "figures", "failures", "step", "avoidable", "orders", "conversations", "budgets", "quotas", "events", "welcome", "naming", ...GROUPS];
  const slots = Object.fromEntries(names.map((name) => [name, h("div", { id: name })]));
  const [periods, filters, spend] = [periodPicker(), filterBar(), chart("Spend over time", 210)];
  const holdout = holdoutCard();
  const cards = {
    failures: card("Failed and refused calls", slots.failures),
    spend: card(["Spend over time", slots.step], spend.element),
    conversations: card(["Conversations", slots.orders], slots.conversations),
    avoidable: card("Avoidable costs", slots.avoidable),
    quotas: card("Plans", slots.quotas),
    ...Object.fromEntries(GROUPS.map((by) => [by, card(`By ${words(by)}`, slots[by], by === "model" && slots.naming)])),
  };
  const content = h("div.stack", { hidden: true },
    slots.alerts, slots.figures, cards.failures, cards.spend, cards.conversations, cards.avoidable, holdout.element,
    h("div.columns.four", {}, GROUPS.map((by) => cards[by])),
    h("div.columns", {}, h("div.stack", {}, cards.quotas, card("Budgets", slots.budgets)), card("Events", slots.events)));
  const heading = h("div", {},
    h("div.heading", {}, h("div", {}, h("h1", {}, "Overview"), slots.covered), periods.element),
    h("div.toolbar", {}, filters.element, slots.stop));
  let knownLabels = {};
  document.title = "Pleat";

  async function load(parameters) {
    const view = { ...parameters, since: parameters.since || "24h", order: parameters.order || "cost", models: parameters.models === "billed_model" ? "billed_model" : "model" };
    periods.update(view);
    filters.update(view, knownLabels);
    show(slots.orders, view, () => choices("Order", ORDERS, view.order, (order) => ({ order })));
    show(slots.naming, view, () => choices("Models", MODELS, view.models, (models) => ({ models })));
    const period = { since: view.since === "all" ? "" : view.since, until: view.until };
    const scope = { ...period, ...Object.fromEntries(Object.keys(unfiltered).map((name) => [name, view[name]])) };
    const subjects = Math.max(FIRST_SUBJECTS, ...Object.keys(wanted).filter((name) => name.startsWith("budget ")).map((name) => wanted[name]));
    const [overview, conversations, labels, events, failures, ...groups] = await Promise.all([
      get("overview", { ...scope, subjects: Math.min(subjects, MOST_SUBJECTS) }),
      list("conversations", { ...scope, order: view.order }, wanted.conversations),
      get("labels", period),
      list("events", scope, wanted.events),
      view.failed && list("errors", { ...scope, refused: "true" }, wanted.failures),
      ...GROUPS.map((by) => (wanted[by] || grouping(by, view) !== by) && list("report", { ...scope, by: grouping(by, view) }, wanted[by] ?? FIRST_SHARES)),
    ]);
    return { view, scope, overview, conversations, labels, events, failures, groups };
  }

  function draw(data) {
    const { view, overview, labels, events } = data;
    content.hidden = heading.hidden = overview.empty;
    show(slots.welcome, [overview.empty, overview.client_key], () => overview.empty && welcome(overview.client_key));
    knownLabels = labels;
    filters.update(view, labels);
    show(slots.covered, covered(overview), (text) => text);
    drawAlerts(data);
    drawSpend(data);
    drawConversations(data);
    drawShares(data);
    drawCaps(data);
    holdout.update(overview.has_holdout, data.scope, view);
    show(slots.events, [eventRows(events, overview.now_ms), events.more], ([items]) =>
      [eventList(items, { linked: true }), events.more && extend("events")]);
  }

  function drawAlerts({ view, overview: { stops, budgets, shadow, unpriced_models } }) {
    const chosen = ["end_user", "tag", "caller"].filter((per) => view[per] && view[per] !== NO_LABEL).map((per) => ({ per, subject: view[per] }));
    const targets = chosen.length ? chosen : [{ per: "total", subject: "" }];
    show(slots.stop, [targets, stops], () => targets.map((target) => stopButton(target, stops, refresh)));
    const capped = budgets.map(({ subjects, ...budget }) => budget);
    show(slots.alerts, [targets, stops, capped, shadow, unpriced_models], () =>
      [stopNotices(stops, stops, targets, refresh), budgetAlerts(capped), notices(shadow, unpriced_models)]);
  }

  function drawSpend({ view, failures, overview: { totals, timeline, avoidable } }) {
    show(slots.figures, { totals, listsFailures: Boolean(failures), view }, figures);
    cards.failures.hidden = !failures;
    if (failures) show(slots.failures, failures, () => [failureList(failures.items, { linked: true }), failures.more && extend("failures")]);
    cards.spend.hidden = !timeline;
    if (timeline) {
      spend.update(spendChart(timeline));
      show(slots.step, timeline.step_ms, (stepMs) => h("span.soft.small", {}, `in steps of ${stepName(stepMs)}`));
    }
    cards.avoidable.hidden = !avoidable.length;
    show(slots.avoidable, [avoidable, wanted.avoidable], () =>
      [findingList(avoidable.slice(0, wanted.avoidable), { linked: true }), avoidable.length > wanted.avoidable && extend("avoidable")]);
  }

  function drawConversations({ view, conversations, overview: { stops, now_ms } }) {
    // What a search finds comes before the chart, where it is seen without scrolling.
    const following = view.q ? cards.avoidable : cards.conversations;
    if (cards.spend.nextSibling !== following) following.before(cards.spend);
    const rows = conversations.items.map((row) => ({
      ...row,
      when: row.last_ms && when(row.last_ms, now_ms),
      stopped: isStopped(stops, { per: "conversation", subject: row.conversation }),
    }));
    show(slots.conversations, [rows, conversations.more, view], () =>
      [rows.length ? conversationTable(rows) : noConversations(view), conversations.more && extend("conversations")]);
  }

  function drawShares({ view, overview, groups }) {
    GROUPS.forEach((by, index) => {
      const page = groups[index] || { items: overview[`by_${by}`], more: overview.truncated.includes(by) };
      cards[by].hidden = by === "end_user" && !page.items.some((row) => row.end_user);
      show(slots[by], [page, overview.totals.cost_usd, view], () => [shares(grouping(by, view), page.items, overview.totals.cost_usd), page.more && extend(by)]);
    });
  }

  function drawCaps({ overview: { budgets, quotas } }) {
    const listed = budgets.map((budget) => {
      const subjects = budget.subjects.slice(0, wanted[`budget ${budget.name}`] ?? FIRST_SUBJECTS);
      return { ...budget, subjects, more: subjects.length < MOST_SUBJECTS && (budget.more || subjects.length < budget.subjects.length) };
    });
    show(slots.budgets, listed, () => budgetList(listed, (budget) => budget.more && extend(`budget ${budget.name}`, FIRST_SUBJECTS)));
    cards.quotas.hidden = !quotas.length;
    show(slots.quotas, [quotas, wanted.quotas], () =>
      [quotaList(quotas.slice(0, wanted.quotas)), quotas.length > wanted.quotas && extend("quotas")]);
  }

  return { element: h("div", {}, heading, slots.welcome, content), wanted, load, draw };
}

const grouping = (by, view) => (by === "model" ? view.models : by);

function covered({ since, until }) {
  const [start, end] = [since, until].map((time) => time && moment(Date.parse(time)));
  const period = start ? `${start} to ${end ?? "now"}` : end ? `Up to ${end}` : "All time";
  return `${period} · ${ZONE} time`;
}

function noConversations(view) {
  const isFiltered = ["q", ...FILTERS].some((name) => view[name]);
  const allTime = h("a", { href: changed({ since: "all", until: "" }) }, "Look in all time");
  if (view.since === "all" && !view.until) return nothing("No conversation matches.");
  return nothing([isFiltered ? "No conversation in this period matches. " : "No calls in this period. ", allTime]);
}

/** The start of a generated name is enough for the commands. */
const shortName = (name) => (/^[0-9a-f]{8}[0-9a-f-]{8,}$/.test(name) ? name.slice(0, 8) : name);

function conversationName(row) {
  if (row.conversation === "") return h("span.soft", {}, "Calls outside any conversation");
  const facts = [
    row.project && folder(row.project),
    row.agent,
    row.title && shortName(row.conversation),
    row.subagents > 0 && `${count(row.subagents, "sub-agent")} for ${dollars(row.subagents_usd, row.cost_usd)}`,
  ].filter(Boolean);
  return [
    h("div.name", {}, conversationLink(row)),
    h("div.chips", {},
      facts.length > 0 && h("span.soft.small.wrap", {}, facts.map((fact, index) => [index > 0 && " · ", h("bdi", {}, fact)])),
      row.tag && chip(row.tag),
      row.end_user && chip(`end user ${row.end_user}`),
      row.errors > 0 && chip(count(row.errors, "error"), "bad"),
      row.stopped ? chip("stopped", "bad") : row.refused > 0 && chip("refused", "bad")),
  ];
}

function conversationTable(rows) {
  const most = Math.max(...rows.map((row) => row.cost_usd));
  return table("Conversations", [
    ["Conversation", conversationName, "main"],
    ["Model", (row) => row.model && label(row.model), "soft.plain.model"],
    ["Last call", (row) => [row.when === "just now" && h("span.dot.good"), row.when], "soft.plain"],
    ["Calls", (row) => whole(row.calls), "number"],
    ["Input", (row) => short(row.input_tokens), "number"],
    ["Cached", (row) => percent(row.cache_hit_rate), "number"],
    ["Saved", (row) => savings(row.saved_usd, most), "number"],
    ["Spend", (row) => h("div.spend", {}, meter(row.cost_usd / most), h("b", {}, cost(row, most))), "number.last"],
  ], rows);
}

/** Each is a link that filters the page by it. */
function shares(by, rows, total) {
  if (!rows.length) return nothing("No calls.");
  const name = (row) => {
    if (by === "project" && isWithheld()) return h("span.soft", {}, "Name withheld");
    return FILTERS.includes(by) ? h("a", { href: changed({ [by]: row[by] || NO_LABEL }) }, label(row[by])) : label(row[by]);
  };
  return h("ul.shares", {}, rows.map((row, index) => h("li.item", {},
    h("div.line", {}, name(row), h("b", {}, cost(row, total))),
    h("div.line", {}, meter(row.cost_usd / total, by !== "model" ? "" : index < 6 ? `c${index}` : "neutral"), h("span.soft.small", {}, count(row.calls, "call"))))));
}

const notices = (shadow, unpriced) => [
  shadow && h("p.notice", {}, h("b", {}, "Shadow mode."), " Requests are forwarded untouched, and Pleat only works out what it would save."),
  unpriced.slice(0, 3).map(({ notice }) => h("p.notice", {}, notice)),
  unpriced.length > 3 && h("p.notice", {}, `No price either: ${unpriced.slice(3).map(({ model }) => model).join(", ")}.`),
];
