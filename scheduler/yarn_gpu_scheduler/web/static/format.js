// Numbers, sizes and times, in words.

const WHOLE = new Intl.NumberFormat("en");
const CLOCK = new Intl.DateTimeFormat(undefined, { timeStyle: "medium", hourCycle: "h23" });
const DAY = new Intl.DateTimeFormat(undefined, { month: "short", day: "numeric" });

export const count = (value) => WHOLE.format(value);
export const counted = (value, noun) => `${count(value)} ${noun}${value === 1 ? "" : "s"}`;
export const sum = (values) => values.reduce((total, value) => total + value, 0);
/** RANK_FAILED becomes "Rank failed". */
export const words = (name) =>
  (name ?? "")
    .toLowerCase()
    .replaceAll("_", " ")
    .replace(/^./, (first) => first.toUpperCase())
    .replace(/^([cg])pus$/i, (_, first) => `${first}PUs`)
    .replace(/^Yarn/, "YARN");

export function number(value) {
  if (value == null) return "not finite";
  const size = Math.abs(value);
  if (size >= 1e9 || (size && size < 1e-4)) return value.toExponential(2).replace(/\.?0+e/, "e");
  return size >= 1e4 ? count(Math.round(value)) : String(Number(value.toPrecision(4)));
}

export function bytes(value) {
  const power = Math.min(4, Math.floor(Math.log2(value || 1) / 10));
  const scaled = value / 1024 ** power;
  return `${Number(scaled.toFixed(scaled < 10 ? 1 : 0))} ${["B", "KiB", "MiB", "GiB", "TiB"][power]}`;
}

export const mib = (value) => bytes(value * 2 ** 20);

export function duration(seconds) {
  const s = Math.max(0, Math.round(seconds));
  const [d, h, m] = [s / 86400, (s / 3600) % 24, (s / 60) % 60].map(Math.floor);
  if (d) return `${d}d ${h}h`;
  if (h) return `${h}h ${m}m`;
  return m ? `${m}m ${s % 60}s` : `${s}s`;
}

/** Seconds since 1970 of a timestamp; now, if there is none. */
export const seconds = (time) => (time ? Date.parse(time) : Date.now()) / 1000;
export const ago = (time) => `${duration(seconds() - seconds(time))} ago`;
export const clock = (s) => CLOCK.format(s * 1000);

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
