// Says how fresh the figures are, and sets the pace of asking for new ones.

import { instant } from "./format.js";

const LIVE_MS = 5000;
const [LEAST_PAUSE_MS, MOST_PAUSE_MS] = [2000, 10_000];
const [LEAST_PATIENCE_MS, FIRST_PATIENCE_MS] = [8000, 60_000];
const [status, trouble] = ["status", "trouble"].map((id) => document.getElementById(id));

let answeredAt = null;
let failure = null;
let tookMs = [];

function render() {
  const isLive = answeredAt !== null && Date.now() - answeredAt < LIVE_MS;
  const state = failure?.state ?? (isLive ? "Live" : answeredAt === null ? "Loading" : "Stale");
  const text = state === "Stale" ? `As of ${instant(answeredAt)}` : state;
  const age = answeredAt === null || !failure?.isOld ? "" : ` The figures below are from ${instant(answeredAt)}.`;
  const problem = failure?.message ? failure.message + age : "";
  if (status.textContent !== text) status.textContent = text;
  if (trouble.textContent !== problem) trouble.textContent = problem;
  trouble.hidden = !problem;
  document.body.dataset.state = state;
}

export function answered(ms) {
  [answeredAt, failure, tookMs] = [Date.now(), null, [...tookMs.slice(-1), ms]];
  render();
}

export function failed(state, message = "", isOld = true) {
  failure = { state, message, isOld };
  render();
}

/** Nothing has been answered for what the page is now to show. */
export function startOver() {
  answeredAt = null;
  render();
}

// The quicker of the last two answers, so that one stall does not pass for a slow server.
const usualMs = () => (tookMs.length < 2 ? 0 : Math.min(...tookMs));

/** The slower the answers, the rarer the questions: an open tab never takes much of the server's time. */
export const pauseMs = () => (failure ? LEAST_PAUSE_MS : Math.min(MOST_PAUSE_MS, Math.max(LEAST_PAUSE_MS, 10 * usualMs())));

/** How long to wait before asking again. A connection to a server that has vanished may never fail. */
export const patienceMs = () => (answeredAt === null ? FIRST_PATIENCE_MS : Math.max(LEAST_PATIENCE_MS, 4 * usualMs()));

setInterval(render, 500);
document.addEventListener("visibilitychange", render);
