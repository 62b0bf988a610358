// Figures and times as text. Dollars are written as `pleat report` writes them.

const NUMBERS = "en-US";
const compact = new Intl.NumberFormat(NUMBERS, { notation: "compact", maximumSignificantDigits: 3 });

export const whole = (number) => number.toLocaleString(NUMBERS);
export const short = (number) => compact.format(number).replace("K", "k");
export const count = (number, noun) => `${whole(number)} ${noun}${number === 1 ? "" : "s"}`;
export const percent = (share) => (Number.isFinite(share) ? `${Math.round(share * 100)}%` : "–");
/** For a part that is worth naming however small it is. */
export const smallPercent = (share) => (share > 0 && share < 0.005 ? "<1%" : percent(share));

/** In cents if it is, or is part of, a dollar or more. Else finer, and a small cost never shows as none. */
export function dollars(amount, partOf = 0) {
  if (amount === null) return "unknown";
  const size = Math.abs(amount);
  const places = size >= 1 || size === 0 || (partOf >= 1 && size >= 0.005) ? 2 : Math.max(4, -Math.floor(Math.log10(size)));
  const digits = size.toLocaleString(NUMBERS, { minimumFractionDigits: places, maximumFractionDigits: places });
  return `${amount < 0 ? "-" : ""}$${digits}`;
}

export function axisDollars(amount) {
  if (amount >= 1000 || amount === 0) return `$${short(amount)}`;
  return `$${amount.toLocaleString(NUMBERS, { maximumSignificantDigits: 3 }).replace(/\.\d$/, "$&0")}`;
}

const formatter = (options) => new Intl.DateTimeFormat(undefined, options).format;
const CLOCK = { hour: "2-digit", minute: "2-digit", hourCycle: "h23" };
const DAY = { month: "short", day: "numeric" };
const SECONDS = { ...CLOCK, second: "2-digit" };

/** With the year, unless it is this one. */
function dated(options) {
  const [usual, withYear] = [formatter(options), formatter({ ...options, year: "numeric" })];
  return (ms) => (new Date(ms).getFullYear() === new Date().getFullYear() ? usual : withYear)(ms);
}

export const day = formatter(DAY);
export const clock = formatter(CLOCK);
export const seconds = formatter(SECONDS);
export const date = dated(DAY);
export const moment = dated({ ...DAY, ...CLOCK });
export const instant = dated({ ...DAY, ...SECONDS });
export const ZONE = Intl.DateTimeFormat().resolvedOptions().timeZone;

export function duration(ms) {
  if (ms < 1000) return `${ms} ms`;
  if (ms < 60_000) return `${(ms / 1000).toFixed(ms < 10_000 ? 1 : 0)} s`;
  const minutes = Math.round(ms / 60_000);
  if (minutes < 60) return `${minutes} min`;
  return minutes < 48 * 60 ? `${Math.round(minutes / 6) / 10} h` : `${Math.round(minutes / 1440)} days`;
}

const ago = (ms, nowMs) => (nowMs - ms < 60_000 ? "just now" : `${duration(nowMs - ms).replace(/\.\d/, "")} ago`);
/** How long ago within the last hour, and before that the date and time. */
export const when = (ms, nowMs) => (nowMs - ms < 3_570_000 ? ago(ms, nowMs) : moment(ms));
export const words = (name) => name.replaceAll("_", " ");
export const folder = (path) => path.split(/[/\\]/).findLast(Boolean) ?? path;
