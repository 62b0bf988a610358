// The ledger's rows: a conversation's calls, its threads, and the calls that failed.

import { changed } from "./address.js";
import { h } from "./dom.js";
import { dollars, duration, instant, percent, short, whole, words } from "./format.js";
import { chip, conversationLink, cost, label, meter, nothing, table } from "./parts.js";

export const isUnpriced = (call) => Number((call.cost_usd === null && call.cost_source !== "none") || call.cost_omits !== "");
export const isEstimated = (call) => Number(call.usage_source === "estimated");
export const isFolded = (call) => Boolean(call.checkpoint_id) && !call.shadow;
export const threadOf = ({ thread }) => thread || "main";
export const threadName = (thread) => thread.replace(/^main$/, "Main").replace(/^subagent/, "Sub-agent").replace(/^side /, "Side call: ");

const failure = (call) => [call.outcome, call.status >= 400 && call.status, words(call.error_class)].filter(Boolean).join(" · ");

function whatHappened(call, usualModel, score) {
  const wasSent = call.outcome !== "refused";
  return [
    h("div.chips", {},
      threadOf(call) !== "main" && chip(threadName(call.thread)),
      call.purpose !== "client" && chip(`${call.purpose} call`),
      call.request_model && call.request_model !== usualModel && chip(call.request_model),
      call.outcome !== "ok" && chip(failure(call), "bad"),
      call.in_loop && chip("in a loop", "warn"),
      typeof score === "number" && chip(`score ${score}`),
      call.purpose === "client" && h("span.soft.wrap", {}, wasSent ? call.compaction.replace(/^none:/, "Not compacted:").replace(/^reused:/, "Checkpoint reused:") : "Nothing was forwarded")),
    call.error_message && h("div.small.wrap", {}, call.error_message),
    (call.cache_miss || call.cache_miss_cause) && h(`div.small.wrap.${call.cache_miss_cause === "compaction" ? "soft" : "warn"}`, {},
      `Cache miss${call.cache_miss_usd ? `, ${dollars(call.cache_miss_usd)}` : ""}: ${call.cache_miss || call.cache_miss_cause}`),
  ];
}

export function callTable(calls, { model, scores }) {
  if (!calls.length) return nothing("No calls.");
  const scored = new Map(scores.map((score) => [score.call_id, score.score]));
  const price = (call) => cost({ cost_usd: call.cost_usd ?? 0, estimated_calls: isEstimated(call), unpriced_calls: isUnpriced(call), subscription_calls: call.subscription ? 1 : 0 });
  const ifSent = (cell) => (call) => (call.outcome === "refused" ? "–" : cell(call));
  return table("Calls, latest first", [
    ["Time", (call) => h("span", { title: call.id }, instant(call.at_ms)), "soft.plain"],
    ["Turn", (call) => whole(call.turn), "number"],
    ["What happened", (call) => whatHappened(call, model, scored.get(call.id)), "main"],
    ["Original", (call) => [isFolded(call) && h("abbr", { title: "An estimate: the provider counts only what is forwarded" }, "~"), whole(call.tokens_original)], "number"],
    ["Forwarded", ifSent((call) => whole(call.tokens_forwarded)), "number"],
    ["Cached", ifSent((call) => whole(call.cache_read_tokens)), "number"],
    ["Output", ifSent((call) => whole(call.output_tokens)), "number"],
    ["Took", (call) => duration(call.latency_ms), "number.soft"],
    ["Cost", (call) => h("b", {}, price(call)), "number.last"],
  ], calls);
}

/** The main thread first, then the costliest. A thread's link puts it in the charts. */
export function threadTable({ threads, charted, total }) {
  const rank = (row) => (threadOf(row) === "main" ? Number.MAX_VALUE : row.cost_usd);
  const name = (row) => h("div.chips", {},
    h("a.name", { href: changed({ thread: threadOf(row) === "main" ? "" : row.thread }) }, label(threadName(threadOf(row)))),
    threadOf(row) === charted && chip("in the charts"));
  return table("Threads", [
    ["Thread", name, "main"],
    ["Calls", (row) => whole(row.calls), "number"],
    ["Input", (row) => short(row.input_tokens), "number"],
    ["Cached", (row) => percent(row.cache_hit_rate), "number"],
    ["Spend", (row) => h("div.spend", {}, meter(row.cost_usd / total), h("b", {}, cost(row, total))), "number.last"],
  ], threads.toSorted((a, b) => rank(b) - rank(a)));
}

export function failureList(calls, { linked }) {
  if (!calls.length) return nothing("No call failed.");
  return h("ul.findings", {}, calls.map((call) => h("li.item", {},
    h("div.chips", {},
      chip(failure(call), "bad"),
      linked && call.conversation && conversationLink(call),
      h("span.soft.small.wrap", {}, [instant(call.at_ms), call.request_model, call.outcome === "refused" ? `caller ${call.caller}` : `upstream ${call.upstream}`].filter(Boolean).join(" · "))),
    call.error_message && h("p.wrap", {}, call.error_message),
    h("p.soft.wrap", {}, `Advice: ${call.advice}`))));
}
