// The ranges, ticks and labels of a chart's axes, in the form of uPlot's callbacks.

import { numbers } from "../common/format.js";

const SHORT = new Intl.NumberFormat("en", { notation: "compact", maximumSignificantDigits: 4 });
// The distances that ticks of steps may have: 1, 2, 5, 10 and so on.
export const WHOLE_STEPS = Array.from(
  { length: 48 },
  (_, i) => [1, 2, 5][i % 3] * 10 ** Math.floor(i / 3),
);

export function tickLabels(_plot, values) {
  const exact = numbers(values.map((value) => Number(value.toPrecision(12))));
  const largest = Math.max(...values.map(Math.abs));
  const short =
    largest >= 1e4 && largest < 1e15
      ? values.map((each, index) => (Math.abs(each) < 1000 ? exact[index] : SHORT.format(each)))
      : exact;
  return new Set(short).size === short.length ? short : exact;
}

export function linearRange(_plot, low, high) {
  if (low == null) return [0, 1];
  const size = Math.max(Math.abs(low), Math.abs(high));
  const margin = high / 16 - low / 16 > size * 1e-10 ? high / 16 - low / 16 : size / 10 || 1;
  return [low - margin, high + margin];
}

export function logRange(_plot, low, high) {
  if (!(low > 0 && low <= high)) return [1, 10];
  const factor = Math.max(1.01, 10 ** ((Math.log10(high) - Math.log10(low)) / 16));
  return [low / factor || low, Math.min(high * factor, Number.MAX_VALUE)];
}

/** uPlot's own ticks of a log scale are missing where all values lie within one decade. */
export function logTicks(_plot, _axis, low, high) {
  const [from, decades] = [Math.log10(low), Math.log10(high) - Math.log10(low)];
  const ticks = [0.1, 0.3, 0.5, 0.7, 0.9].map((share) => {
    const power = from + share * decades;
    if (decades > 3) return Number(`1e${Math.round(power)}`);
    const unit = 10 ** Math.floor(Math.min(power, Math.log10((high - low) / 4)));
    return Number((Math.round(10 ** power / unit) * unit).toPrecision(12));
  });
  return [...new Set(ticks)].filter((tick) => low <= tick && tick <= high);
}
