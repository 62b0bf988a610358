// One conversation: its tokens and cost call by call, and the text of each checkpoint.

import { get, list } from "./api.js";
import { chart } from "./chart.js";
import { checkpointList } from "./checkpoints.js";
import { h, show } from "./dom.js";
import { ago, axisDollars, count, dollars, duration, moment, percent, seconds, short, whole, words } from "./format.js";
import { overviewLink } from "./overview.js";
import { card, chip, cost, eventList, eventRows, figures, more, nothing, table } from "./parts.js";

const COSTS = { cache_read_usd: ["Cache reads", "c1"], cache_write_usd: ["Cache writes", "c4"], uncached_usd: ["Uncached input", "c0"], output_usd: ["Output", "c2"] };
const PARTS = { system_tokens: ["System", "neutral"], tool_schema_tokens: ["Tool schemas", "c4"], result_tokens: ["Tool results", "c0"], dialogue_tokens: ["Dialogue", "c1"] };
const RECHECKED_CALLS = 20;

export function conversationPage(name, refresh) {
  const wanted = { calls: 10, events: 5 };
  const extend = (what) => more(() => { wanted[what] += 50; refresh(); });
  const slots = Object.fromEntries(["title", "figures", "forgetting", "calls", "events"].map((id) => [id, h("div", { id })]));
  const charts = { tokens: chart("Tokens of each call", 260), cost: chart("Cost of each turn", 210), parts: chart("Where the tokens go", 210) };
  const checkpoints = checkpointList();
  const plotted = h("div.stack", {},
    card("Tokens of each call", charts.tokens.element),
    h("div.columns", {}, card("Cost of each turn", charts.cost.element), card("Where the tokens go", charts.parts.element)));
  const content = h("div.stack", { hidden: true },
    slots.figures, plotted, card("Checkpoints", slots.forgetting, checkpoints.element), card("Calls", slots.calls), card("Events", slots.events));
  let known = { conversation: null, calls: [] };
  let drawn = "";

  async function load() {
    const found = await get("conversation", { name });
    const { conversation } = found;
    const [calls, events] = await Promise.all([
      allCalls(found, known.conversation === conversation ? known.calls : []),
      list("events", { conversation }, wanted.events),
    ]);
    known = { conversation, calls };
    return { found, calls, events };
  }

  function draw({ found, calls, events }) {
    const { totals, now_ms, ...labels } = found;
    document.title = `${found.conversation} · Pleat`;
    content.hidden = false;
    show(slots.title, { ...labels, checkpoints: null, when: ago(found.last_ms, now_ms) }, title);
    show(slots.figures, totals, figures);
    show(slots.forgetting, found.checkpoints.length ? signs(totals) : null, (list) =>
      list && h("p.soft.small", {}, `Signs of forgetting: ${list.join(", ") || "none"}`));
    checkpoints.update(found.checkpoints);
    const version = [found.conversation, calls.length, found.checkpoints.length].join();
    if (version !== drawn) {
      drawn = version;
      const requests = calls.filter((call) => call.purpose === "client" && call.outcome !== "refused" && call.tokens_original);
      plotted.hidden = !requests.length;
      if (requests.length) {
        charts.tokens.update(tokenChart(requests, found.checkpoints));
        charts.cost.update(costChart(calls));
        charts.parts.update(partChart(requests));
      }
    }
    show(slots.calls, [version, wanted.calls, found.scores], () =>
      [callTable(calls.slice(-wanted.calls).reverse(), found.scores), calls.length > wanted.calls && extend("calls")]);
    show(slots.events, [eventRows(events, now_ms), events.more], ([rows]) =>
      [eventList(rows, { linked: false }), events.more && extend("events")]);
  }

  return { element: h("div", {}, h("a.back", { href: overviewLink }, "← Overview"), slots.title, content), load, draw };
}

/** Fetches only the end of the list, unless a slow call has been booked further up. */
async function allCalls({ conversation, totals }, known) {
  const rows = totals.calls + totals.summary_calls + totals.analysis_calls + totals.attempts;
  if (rows === known.length) return known;
  const kept = known.slice(0, -RECHECKED_CALLS);
  const { items } = await list("calls", { conversation }, Infinity, kept.length);
  if (!kept.length || items[0]?.id === known[kept.length].id) return [...kept, ...items];
  return (await list("calls", { conversation })).items;
}

function title({ conversation, model, tag, caller, first_ms, last_ms, when, scores }) {
  const verdict = scores.find((score) => !score.call_id);
  return h("div.title", {},
    h("h1.wrap", {}, h("bdi", {}, conversation)),
    h("div.chips", {},
      model && chip(model), tag && chip(`tag ${tag}`), caller && chip(`caller ${caller}`),
      typeof verdict?.score === "number" && chip(`score ${verdict.score}`),
      typeof verdict?.success === "boolean" && (verdict.success ? chip("succeeded", "good") : chip("failed", "bad")),
      h("span.soft.small", {}, `Began ${moment(first_ms)} · ran ${duration(last_ms - first_ms)} · last call ${when}`)));
}

const signs = ({ files_reread, edits_failed, unfoldings }) => [
  files_reread > 0 && `${count(files_reread, "folded file")} read again`,
  edits_failed > 0 && `${count(edits_failed, "failed edit")} of a folded file`,
  unfoldings > 0 && count(unfoldings, "unfolding"),
].filter(Boolean);

const byCall = (requests) => ({
  length: requests.length,
  format: whole,
  axis: short,
  phase: 1,
  tick: (index) => `${index + 1}`,
  title: (index) => `Call ${index + 1}, turn ${requests[index].turn}, ${seconds(requests[index].at_ms)}`,
});

function tokenChart(requests, checkpoints) {
  const series = (name, tone, shape, field) => ({ name, tone, shape, values: requests.map((call) => call[field]) });
  const most = requests.reduce((tokens, call) => Math.max(tokens, call.tokens_original), 0);
  const limit = series("Window", "bad", "limit", "window_tokens");
  // A window far above every call would flatten the lines, so it is then only named.
  const near = limit.values.some((tokens) => tokens && tokens <= 4 * most);
  const far = !near && limit.values.findLast(Boolean);
  const positions = new Map(requests.map((call, index) => [call.id, index]));
  const marks = checkpoints.map((checkpoint) => ({
    index: positions.get(checkpoint.call_id) ?? requests.findIndex((call) => call.checkpoint_id === checkpoint.id),
    tone: checkpoint.method === "recall" ? "c4" : "c2",
    checkpoint,
  })).filter(({ index }) => index >= 0);
  return {
    ...byCall(requests),
    series: [
      series("Original", "neutral", "area", "tokens_original"),
      series("Forwarded", "c0", "area", "tokens_forwarded"),
      near && limit,
    ].filter(Boolean),
    keys: [
      far && { ...limit, name: `Window of ${short(far)}, far above` },
      marks.some(({ tone }) => tone === "c2") && { name: requests.at(-1).shadow ? "Would compact" : "Compaction", tone: "c2", shape: "pin" },
      marks.some(({ tone }) => tone === "c4") && { name: "Unfolding", tone: "c4", shape: "pin" },
    ].filter(Boolean),
    marks,
    notes: (index) => [requests[index].compaction],
  };
}

function costChart(calls) {
  const turns = new Map();
  for (const call of calls) {
    const turn = turns.get(call.turn) ?? turns.set(call.turn, []).get(call.turn);
    turn.push(call);
  }
  const numbers = [...turns.keys()].sort((a, b) => a - b);
  const sum = (amount) => numbers.map((turn) => turns.get(turn).reduce((total, call) => total + amount(call), 0));
  const own = (call) => call.purpose === "summary" || call.purpose === "analysis";
  const unsplit = (call) => Object.keys(COSTS).reduce((left, field) => left - call[field], call.cost_usd ?? 0);
  const series = [
    ...Object.entries(COSTS).map(([field, [name, tone]]) => ({ name, tone, values: sum((call) => (own(call) ? 0 : call[field])) })),
    { name: "Pleat's calls", tone: "c3", values: sum((call) => (own(call) ? call.cost_usd ?? 0 : 0)) },
    { name: "Other", tone: "neutral", values: sum((call) => (own(call) || unsplit(call) < 5e-10 ? 0 : unsplit(call))) },
  ].filter(({ values }) => values.some(Boolean));
  const [totals, unpriced, estimated] = [(call) => call.cost_usd ?? 0, isUnpriced, isEstimated].map(sum);
  return {
    length: numbers.length,
    series: series.map((each) => ({ ...each, shape: "bar" })),
    keys: series.length ? [] : [{ name: unpriced.some(Boolean) ? "This model has no known price" : "Nothing was billed", tone: "neutral" }],
    format: dollars,
    axis: axisDollars,
    phase: numbers[0],
    tick: (index) => `${numbers[index]}`,
    title: (index) => `Turn ${numbers[index]}: ${unpriced[index] && !totals[index] ? "unknown" : dollars(totals[index])}`,
    notes: (index) => [estimated[index] && "Usage is estimated", unpriced[index] && `${count(unpriced[index], "call")} with no price`],
  };
}

const isUnpriced = (call) => Number((call.cost_usd === null && call.cost_source !== "none") || call.cost_omits !== "");
const isEstimated = (call) => Number(call.usage_source === "estimated");

function partChart(requests) {
  const latest = requests.at(-1);
  const total = Object.keys(PARTS).reduce((tokens, field) => tokens + latest[field], 0);
  const share = (tokens) => (tokens && tokens < total / 200 ? "<1%" : percent(tokens / total));
  const series = Object.entries(PARTS).map(([field, [name, tone]]) => (
    { name, share: share(latest[field]), tone, shape: "band", values: requests.map((call) => call[field]) }));
  return { ...byCall(requests), series };
}

function callTable(calls, scores) {
  if (!calls.length) return nothing("No calls.");
  const scored = new Map(scores.map((score) => [score.call_id, score.score]));
  const failure = (call) => [call.outcome, call.status >= 400 && call.status, words(call.error_class)].filter(Boolean).join(" · ");
  const note = (call) => h("div.line", {},
    call.purpose === "client" ? h("span.soft.cut", { title: call.compaction }, call.compaction) : chip(`${call.purpose} call`),
    call.outcome !== "ok" && chip(failure(call), "bad"),
    typeof scored.get(call.id) === "number" && chip(`score ${scored.get(call.id)}`));
  const price = (call) => cost({ cost_usd: call.cost_usd ?? 0, estimated_calls: isEstimated(call), unpriced_calls: isUnpriced(call), subscription_calls: call.subscription ? 1 : 0 });
  return table("Calls, latest first", [
    ["Time", (call) => h("span", { title: call.id }, seconds(call.at_ms)), "soft"],
    ["Turn", (call) => whole(call.turn), "number"],
    ["What Pleat did", note, "main"],
    ["Original", (call) => whole(call.tokens_original), "number.medium"],
    ["Forwarded", (call) => whole(call.tokens_forwarded), "number.medium"],
    ["Cached", (call) => whole(call.cache_read_tokens), "number.wide"],
    ["Output", (call) => whole(call.output_tokens), "number.wide"],
    ["Took", (call) => duration(call.latency_ms), "number.wide.soft"],
    ["Cost", (call) => h("b", {}, price(call)), "number"],
  ], calls);
}
