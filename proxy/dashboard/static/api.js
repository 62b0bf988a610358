// The JSON API. The token lives in local storage and travels only in a header: a cookie would go to every port of the host.

import { ZONE } from "./format.js";
import { patienceMs } from "./freshness.js";

export const TOKEN = "pleat-token";

export class ApiError extends Error {
  constructor(status, message) {
    super(message);
    this.status = status;
  }
}

export const hasToken = () => localStorage.getItem(TOKEN) !== null;
export const forgetToken = () => localStorage.removeItem(TOKEN);

let [withheld, behind] = [false, false];

/** Whether the latest answer lacks calls that the ledger has not taken yet. */
export const isBehind = () => behind;

/** Whether the latest answer came without its text, for want of the token. */
export const isWithheld = () => withheld;

/** Keeps a token unless Pleat turns it down, so that a stale or forged link signs nobody out. */
export async function signIn(token) {
  // A header carries bytes, which fetch takes as one character each.
  const bytes = String.fromCharCode(...new TextEncoder().encode(token));
  const isTaken = await ask("stops", {}, { Authorization: `Bearer ${bytes}` })
    .then(() => !withheld, (fault) => fault.status === 503 && !hasToken());
  if (isTaken) localStorage.setItem(TOKEN, bytes);
  return isTaken;
}

export function get(route, parameters = {}) {
  const given = Object.entries({ ...parameters, tz: ZONE }).filter(([, value]) => value);
  return ask(`${route}?${new URLSearchParams(given)}`);
}

export const post = (route, fields) =>
  ask(route, { method: "POST", body: JSON.stringify(fields) }, { "Content-Type": "application/json" });

async function ask(target, options = {}, headers = {}) {
  const token = hasToken() ? { Authorization: `Bearer ${localStorage.getItem(TOKEN)}` } : {};
  let response, body;
  try {
    response = await fetch(`api/${target}`, { ...options, headers: { ...token, ...headers }, signal: AbortSignal.timeout(patienceMs()) });
    body = await response.text();
  } catch {
    throw new ApiError(0, "Pleat does not answer.");
  }
  if (response.ok) {
    withheld = response.headers.has("x-pleat-withheld");
    behind = response.headers.has("x-pleat-ledger");
    return JSON.parse(body);
  }
  throw new ApiError(response.status, reason(body) ?? `Pleat answered with status ${response.status}.`);
}

function reason(body) {
  try {
    return JSON.parse(body).error.message;
  } catch {
    return undefined;
  }
}

/** Up to `wanted` items from an offset on, over as many pages as that takes. */
export async function list(route, parameters, wanted = Infinity, offset = 0) {
  const items = [];
  while (offset !== null && items.length < wanted) {
    const page = await get(route, { ...parameters, offset, limit: Math.min(wanted - items.length, 500) });
    items.push(...page.items);
    offset = page.next_offset;
  }
  return { items, more: offset !== null };
}
