// The data of a conversation's three charts.

import { axisDollars, count, dollars, instant, short, smallPercent, whole } from "./format.js";
import { isEstimated, isFolded, isUnpriced, threadOf } from "./rows.js";

const COSTS = { cache_read_usd: ["Cache reads", "c1"], cache_write_usd: ["Cache writes", "c4"], uncached_usd: ["Uncached input", "c0"], output_usd: ["Output", "c2"] };
const PARTS = { system_tokens: ["System", "neutral"], tool_schema_tokens: ["Tool schemas", "c4"], result_tokens: ["Tool results", "c0"], dialogue_tokens: ["Dialogue", "c1"] };

/** A thread's requests. One that failed and was sent again shares its retry's place, in `ids`. */
export function requestsOf(calls, thread) {
  const requests = [];
  for (const call of calls) {
    if (call.purpose !== "client" || call.outcome === "refused" || !call.tokens_original || threadOf(call) !== thread) continue;
    const last = requests.at(-1);
    const earlier = last?.turn === call.turn && last.outcome !== "ok" ? requests.pop().ids : [];
    requests.push({ ...call, ids: [...earlier, call.id] });
  }
  return requests;
}

const byTurn = (requests) => ({
  length: requests.length,
  format: whole,
  axis: short,
  counts: true,
  phase: requests[0].turn,
  tick: (index) => `${requests[index].turn}`,
  title: (index) => `Turn ${requests[index].turn}, ${instant(requests[index].at_ms)}`,
});

export function tokenChart(requests, checkpoints) {
  const series = (name, tone, shape, field) => ({ name, tone, shape, values: requests.map((call) => call[field]) });
  const most = requests.reduce((tokens, call) => Math.max(tokens, call.tokens_original), 0);
  const limit = series("Window", "bad", "limit", "window_tokens");
  // A window far above every call would flatten the lines, so it is then only named.
  const near = limit.values.some((tokens) => tokens && tokens <= 4 * most);
  const far = !near && limit.values.findLast(Boolean);
  const positions = new Map(requests.flatMap((call, index) => call.ids.map((id) => [id, index])));
  const marks = checkpoints.map((checkpoint) => ({
    index: positions.get(checkpoint.call_id) ?? requests.findIndex((call) => call.checkpoint_id === checkpoint.id),
    tone: checkpoint.method === "recall" ? "c4" : "c2",
    checkpoint,
  })).filter(({ index }) => index >= 0);
  // Where a call has both, the compaction's pin is drawn last, and so on top.
  marks.sort((one, other) => other.tone.localeCompare(one.tone));
  return {
    ...byTurn(requests),
    series: [
      series(requests.some(isFolded) ? "Original, estimated" : "Original", "neutral", "area", "tokens_original"),
      series("Forwarded", "c0", "area", "tokens_forwarded"),
      near && limit,
    ].filter(Boolean),
    keys: [
      far && { ...limit, name: `Window of ${short(far)}, far above` },
      marks.some(({ tone }) => tone === "c2") && { name: requests.at(-1).shadow ? "Would compact" : "Compaction", tone: "c2", shape: "pin" },
      marks.some(({ tone }) => tone === "c4") && { name: "Unfolding", tone: "c4", shape: "pin" },
    ].filter(Boolean),
    marks,
    notes: (index) => [requests[index].compaction, requests[index].ids.length > 1 && `Sent ${requests[index].ids.length} times`],
  };
}

/** A thread's turns in order of time. Their numbers repeat where the client has shortened its history. */
function turnsOf(calls, thread) {
  const turns = [{ number: null, calls: [], answeredAtMs: Infinity }];
  for (const call of calls.filter((each) => thread === "main" || threadOf(each) === thread)) {
    const last = turns.at(-1);
    if (threadOf(call) === thread && ["client", "attempt", "summary"].includes(call.purpose)) {
      if (last.number !== null && (call.turn !== last.number || call.at_ms > last.answeredAtMs)) turns.push({ calls: [], answeredAtMs: Infinity });
      turns.at(-1).number = call.turn;
      if (call.purpose === "client" && call.outcome === "ok") turns.at(-1).answeredAtMs = call.at_ms;
    }
    turns.at(-1).calls.push(call);
  }
  return turns;
}

/** The main thread's turns also bear what sub-agents and side calls spent meanwhile. */
export function costChart(calls, thread) {
  const turns = turnsOf(calls, thread);
  const numbers = turns.map(({ number }) => number);
  const sum = (amount) => turns.map((turn) => turn.calls.reduce((total, call) => total + amount(call), 0));
  const isOwn = (call) => call.purpose === "summary" || call.purpose === "analysis";
  const payer = (call) => (isOwn(call) ? "own" : threadOf(call) === thread ? "thread" : "others");
  const paidBy = (who, amount = (call) => call.cost_usd ?? 0) => sum((call) => (payer(call) === who ? amount(call) : 0));
  const unsplit = (call) => Object.keys(COSTS).reduce((left, field) => left - call[field], call.cost_usd ?? 0);
  const series = [
    ...Object.entries(COSTS).map(([field, [name, tone]]) => ({ name, tone, values: paidBy("thread", (call) => call[field]) })),
    { name: "Pleat's calls", tone: "c3", values: paidBy("own") },
    { name: "Sub-agents and side calls", tone: "c5", values: paidBy("others") },
    { name: "Other", tone: "neutral", values: paidBy("thread", (call) => (unsplit(call) < 5e-10 ? 0 : unsplit(call))) },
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

export function partChart(requests) {
  const latest = requests.at(-1);
  const total = Object.keys(PARTS).reduce((tokens, field) => tokens + latest[field], 0);
  const share = (tokens) => smallPercent(tokens / total);
  const series = Object.entries(PARTS).map(([field, [name, tone]]) => (
    { name, share: share(latest[field]), tone, shape: "band", values: requests.map((call) => call[field]) }));
  return { ...byTurn(requests), series };
}
