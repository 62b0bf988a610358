// The JSON API. The admin token lives in this tab's session storage, and travels only in a header.

import { ZONE } from "./format.js";
import { patienceMs } from "./freshness.js";

const TOKEN = "pleat-token";

export class ApiError extends Error {
  constructor(status, message) {
    super(message);
    this.status = status;
  }
}

export const hasToken = () => sessionStorage.getItem(TOKEN) !== null;

export function setToken(token) {
  // A header carries bytes, which fetch takes as one character each.
  sessionStorage.setItem(TOKEN, String.fromCharCode(...new TextEncoder().encode(token)));
}

export function get(route, parameters = {}) {
  const given = Object.entries({ ...parameters, tz: ZONE }).filter(([, value]) => value);
  return ask(`${route}?${new URLSearchParams(given)}`);
}

export const post = (route, fields) =>
  ask(route, { method: "POST", body: JSON.stringify(fields) }, { "Content-Type": "application/json" });

async function ask(target, options = {}, headers = {}) {
  const token = hasToken() ? { Authorization: `Bearer ${sessionStorage.getItem(TOKEN)}` } : {};
  let response, body;
  try {
    response = await fetch(`api/${target}`, { ...options, headers: { ...headers, ...token }, signal: AbortSignal.timeout(patienceMs()) });
    body = await response.text();
  } catch {
    throw new ApiError(0, "Pleat does not answer.");
  }
  if (response.ok) return JSON.parse(body);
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
