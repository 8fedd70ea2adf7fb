// Numbers, sizes, times and programs' lines, as text for people.

const WHOLE = new Intl.NumberFormat("en");
const EXACT = new Intl.NumberFormat("en", { maximumFractionDigits: 12 });
const CLOCK = new Intl.DateTimeFormat(undefined, { timeStyle: "medium", hourCycle: "h23" });
const DAY = new Intl.DateTimeFormat(undefined, { month: "short", day: "numeric" });
const [MIN_DIGITS, MAX_DIGITS] = [4, 14];
const ESCAPES = /\x1b(\[[0-?]*[ -/]*[@-~]|\][^\x07\x1b]*(\x07|\x1b\\)?)|[\x00-\x08\x0b-\x1f\x7f]/g;

export const count = (value) => WHOLE.format(value);
export const counted = (value, noun) => `${count(value)} ${noun}${value === 1 ? "" : "s"}`;
export const percent = (share) => `${Math.round(100 * share)}%`;
export const sum = (values) => values.reduce((total, value) => total + value, 0);
/** RANK_FAILED becomes "Rank failed". */
export const words = (name) =>
  (name ?? "")
    .toLowerCase()
    .replaceAll("_", " ")
    .replace(/^./, (first) => first.toUpperCase())
    .replace(/^([cg])pus$/i, (_, first) => `${first}PUs`)
    .replace(/^Yarn/, "YARN");

function withDigits(value, digits) {
  const size = Math.abs(value);
  if (size >= 1e12 || (size && size < 1e-4))
    return value.toExponential(digits - 1).replace(/\.?0+e/, "e");
  const rounded = Number(value.toPrecision(Math.max(digits, String(Math.trunc(size)).length)));
  return size >= 1e4 ? EXACT.format(rounded) : String(rounded);
}

/** Writes numbers briefly, but so that no two read the same and no small fraction reads as whole. */
export function numbers(values) {
  const finite = [...new Set(values.filter((value) => value != null))];
  const isEnough = (digits) =>
    new Set(finite.map((value) => Number(withDigits(value, digits).replaceAll(",", "")))).size ===
      finite.length &&
    finite.every(
      (value) =>
        Number.isInteger(value) ||
        Math.abs(value) >= 100 ||
        !Number.isInteger(Number(value.toPrecision(digits))),
    );
  let digits = MIN_DIGITS;
  while (digits < MAX_DIGITS && !isEnough(digits)) digits++;
  return values.map((value) => (value == null ? "not finite" : withDigits(value, digits)));
}

export const number = (value) => numbers([value])[0];

/** A program's line as a terminal would leave it: with no colour codes, and a bar's last state. */
export const plain = (text) => text.replace(/\r+$/, "").split("\r").at(-1).replace(ESCAPES, "");

export function bytes(value) {
  const power = Math.min(4, Math.floor(Math.log2(value || 1) / 10));
  const scaled = value / 1024 ** power;
  return `${Number(scaled.toFixed(scaled < 10 ? 1 : 0))} ${["B", "KiB", "MiB", "GiB", "TiB"][power]}`;
}

export const mib = (value) => bytes(value * 2 ** 20);

export function duration(seconds) {
  const s = Math.max(0, Math.round(seconds));
  const [d, h, m] = [s / 86400, (s / 3600) % 24, (s / 60) % 60].map(Math.floor);
  if (d) return h ? `${d}d ${h}h` : `${d}d`;
  if (h) return m ? `${h}h ${m}m` : `${h}h`;
  return m ? `${m}m ${s % 60}s` : `${s}s`;
}

/** Seconds since 1970 of a timestamp; now, if there is none. */
export const seconds = (time) => (time ? Date.parse(time) : Date.now()) / 1000;
export const ago = (time) => `${duration(seconds() - seconds(time))} ago`;
const clock = (s) => CLOCK.format(s * 1000);

/** The local date and time, always of one width: 2031-04-09 17:03:22. */
export function dated(s) {
  const local = new Date(s * 1000 - new Date(s * 1000).getTimezoneOffset() * 60000);
  return local.toISOString().slice(0, 19).replace("T", " ");
}

export function moment(s) {
  const day = DAY.format(s * 1000);
  return day === DAY.format() ? clock(s) : `${day}, ${clock(s)}`;
}

/** When a waiting job may start, and what that rests on, from the answer to `ExplainJob`. */
export function startEstimate(why) {
  if (!why.start_time) return ["No estimate", why.no_estimate];
  const basis = why.start_is_guess ? "a guess from finished jobs" : "by time limits";
  return [`In about ${duration(why.start_in)}`, `${moment(seconds(why.start_time))}, ${basis}`];
}
