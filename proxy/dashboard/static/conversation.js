// One conversation: its tokens and cost call by call, and the text of each checkpoint.

import { link } from "./address.js";
import { get, list } from "./api.js";
import { chart } from "./chart.js";
import { checkpointList } from "./checkpoints.js";
import { h, show } from "./dom.js";
import { eventList, eventRows } from "./events.js";
import { findingList } from "./findings.js";
import { ZONE, count, moment } from "./format.js";
import { card, chip, figures, more } from "./parts.js";
import { lastOverview } from "./place.js";
import { costChart, partChart, requestsOf, tokenChart } from "./plots.js";
import { callTable, failureList, isUnpriced, threadName, threadOf, threadTable } from "./rows.js";
import { stopButton, stopNotices } from "./stops.js";

const RECHECKED_CALLS = 20;
const MORE_ROWS = 50;
const GROUPS = { held_out: "held out of compaction", compacted: "hold-out: compacted as usual" };

export function conversationPage(name, refresh) {
  const wanted = { calls: 10, events: 5, failures: 5 };
  const extend = (what) => more(() => {
    wanted[what] += MORE_ROWS;
    refresh();
  });
  const names = ["title", "stop", "gone", "alerts", "figures", "failures", "avoidable", "threads", "charted", "forgetting", "calls", "events"];
  const slots = Object.fromEntries(names.map((id) => [id, h("div", { id })]));
  const charts = { tokens: chart("Tokens of each call", 260), cost: chart("Cost of each turn", 210), parts: chart("Where the tokens go", 210) };
  const checkpoints = checkpointList();
  const cards = {
    failures: card("Failed and refused calls", slots.failures),
    avoidable: card("Avoidable costs", slots.avoidable),
    threads: card("Sub-agents and side calls", slots.threads),
  };
  const plotted = h("div.stack", {},
    card(["Tokens of each call", slots.charted], charts.tokens.element),
    h("div.columns", {}, card("Cost of each turn", charts.cost.element), card("Where the tokens go", charts.parts.element)));
  const content = h("div", { hidden: true },
    h("div.heading.titled", {}, slots.title, slots.stop),
    h("div.stack", {},
      slots.alerts, slots.figures, cards.failures, plotted, cards.threads, cards.avoidable,
      card("Checkpoints", slots.forgetting, checkpoints.element), card("Calls", slots.calls), card("Events", slots.events)));
  let known = { conversation: null, calls: [] };
  let drawn = "";

  async function load(view) {
    let found;
    try {
      found = await get("conversation", { name, match: name !== "last" && "exact" });
    } catch (fault) {
      if (fault.status === 404) return null;
      throw fault;
    }
    const { conversation } = found;
    const [calls, events, stops, failures] = await Promise.all([
      allCalls(found, known.conversation === conversation && !isRepriced(found, known.calls) ? known.calls : []),
      list("events", { conversation }, wanted.events),
      get("stops"),
      view.failed && list("errors", { conversation, refused: "true" }, wanted.failures),
    ]);
    known = { conversation, calls };
    return { view, found, calls, events, stops: stops.items, failures };
  }

  function draw(data) {
    content.hidden = !data;
    show(slots.gone, !data, (isGone) => isGone && gone(name));
    document.title = `${data ? data.found.title || data.found.conversation : "Gone"} · Pleat`;
    if (!data) return;
    const { view, found, calls, events, failures } = data;
    const { totals, avoidable } = found;
    drawHeading(data);
    show(slots.figures, { totals, listsFailures: Boolean(failures), view }, figures);
    cards.failures.hidden = !failures;
    if (failures) show(slots.failures, failures, () => [failureList(failures.items, { linked: false }), failures.more && extend("failures")]);
    cards.avoidable.hidden = !avoidable.length;
    show(slots.avoidable, avoidable, () => findingList(avoidable, { linked: false }));
    drawCharts(data);
    show(slots.forgetting, found.checkpoints.length ? signs(totals) : null, (seen) =>
      seen && h("p.soft.small", {}, `Signs of forgetting: ${seen.join(", ") || "none"}`));
    const threads = new Map(cards.threads.hidden ? [] : calls.map((call) => [call.id, threadName(threadOf(call))]));
    checkpoints.update(found.checkpoints.map((each, index) => ({ ...each, number: index + 1, thread: threads.get(each.call_id) })));
    const latest = calls.slice(-wanted.calls).reverse();
    show(slots.calls, [latest, calls.length, found.scores], () => [callTable(latest, found), calls.length > wanted.calls && extend("calls")]);
    show(slots.events, [eventRows(events, found.now_ms), events.more], ([rows]) =>
      [eventList(rows, { linked: false }), events.more && extend("events")]);
  }

  function drawHeading({ found, stops }) {
    const { totals, now_ms, checkpoints: _, threads, avoidable, ...labels } = found;
    const target = { per: "conversation", subject: found.conversation };
    const own = stops.filter(({ per, subject }) => per === "total" || found[per] === subject);
    show(slots.title, labels, title);
    show(slots.stop, [target, own], () => stopButton(target, own, refresh));
    show(slots.alerts, stops, () => stopNotices(own, stops, [target], refresh));
  }

  function drawCharts({ view, found, calls }) {
    const threads = found.threads.map(threadOf);
    const charted = [view.thread, "main"].find((thread) => threads.includes(thread)) ?? threads[0];
    cards.threads.hidden = threads.every((thread) => thread === "main");
    show(slots.threads, { threads: found.threads, charted, total: found.totals.cost_usd, view }, threadTable);
    show(slots.charted, charted, () => h("span.soft.small.wrap", {}, charted === "main" ? "by turn" : `${threadName(charted)}, by turn`));
    const version = [found.conversation, charted, calls.length, found.checkpoints.length, prices(found)].join();
    if (version === drawn) return;
    drawn = version;
    const requests = requestsOf(calls, charted);
    plotted.hidden = !requests.length;
    if (!requests.length) return;
    charts.tokens.update(tokenChart(requests, found.checkpoints));
    charts.cost.update(costChart(calls, charted));
    charts.parts.update(partChart(requests));
  }

  return { element: h("div", {}, h("a.back", { href: lastOverview() }, "← Overview"), slots.gone, content), wanted, load, draw };
}

const prices = ({ totals }) => [totals.cost_usd, totals.unpriced_calls];

/** Only a row without a price ever gets another. */
const isRepriced = ({ totals }, calls) => calls.some(isUnpriced) && totals.unpriced_calls !== calls.filter(isUnpriced).length;

/** Fetches only the end of the list, unless a slow call has been booked further up. */
async function allCalls({ conversation, totals, last_ms }, known) {
  const rows = totals.calls + totals.summary_calls + totals.analysis_calls + totals.attempts + totals.extras;
  if (rows === known.length && last_ms === known.at(-1)?.at_ms) return known;
  const kept = known.slice(0, -RECHECKED_CALLS);
  const { items } = await list("calls", { conversation }, Infinity, kept.length);
  if (!kept.length || items[0]?.id === known[kept.length].id) return [...kept, ...items];
  return (await list("calls", { conversation })).items;
}

function gone(name) {
  if (name === "last") return h("section.card.alone", {}, h("h1", {}, "No conversation yet"), h("p", {}, "The next one will show here."));
  return h("section.card.alone", { role: "alert" },
    h("h1", {}, "This conversation is gone"),
    h("p.wrap", {}, "The ledger has none named “", h("bdi", {}, name), "”. It has been forgotten, or the name is not whole."),
    h("a", { href: link("/", { q: name, since: "all" }) }, "Search for names like it"));
}

function title({ conversation, title: words, agent, first_ms, last_ms, scores, holdout_group, ...labels }) {
  const verdict = scores.find((score) => !score.call_id);
  const filter = (name) => labels[name] &&
    h("a", { href: link("/", { since: "all", [name]: labels[name] }) }, chip(name === "model" ? labels[name] : `${name.replace("_", " ")} ${labels[name]}`));
  return h("div.title", {},
    h("h1.wrap", {}, h("bdi", {}, words || conversation)),
    h("div.chips", {},
      words && chip(conversation), agent && chip(agent), ["project", "model", "tag", "caller", "end_user"].map(filter),
      holdout_group && chip(GROUPS[holdout_group]),
      typeof verdict?.score === "number" && chip(`score ${verdict.score}`),
      typeof verdict?.success === "boolean" && (verdict.success ? chip("succeeded", "good") : chip("failed", "bad"))),
    h("p.soft.small", { id: "covered" }, `All its calls, ${moment(first_ms)} to ${moment(last_ms)} · ${ZONE} time`));
}

const signs = ({ files_reread, edits_failed, unfoldings }) => [
  files_reread > 0 && `${count(files_reread, "folded file")} read again`,
  edits_failed > 0 && `${count(edits_failed, "failed edit")} of a folded file`,
  unfoldings > 0 && count(unfoldings, "unfolding"),
].filter(Boolean);
