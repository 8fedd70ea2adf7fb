// One series as a line over steps. Point or use the arrow keys to read it; drag or press + to zoom.

import { h, patch } from "./dom.js";
import { count, counted, moment, number } from "./format.js";

const HEIGHT = 190;
const [LEFT, RIGHT, TOP, BOTTOM] = [52, 12, 14, 22];
// With no more points than this, each gets a dot.
const MOST_DOTS = 30;
const SHORT = new Intl.NumberFormat("en", { notation: "compact", maximumSignificantDigits: 4 });

function ticks(low, high, wanted, least = 0) {
  const rough = (high - low) / wanted;
  const power = 10 ** Math.floor(Math.log10(rough));
  const step = Math.max(least, power * [1, 2, 5, 10].find((each) => each * power >= rough * 0.99));
  const first = Math.ceil(low / step);
  const length = Math.min(2 * wanted, Math.floor(high / step) - first + 1) || 0;
  return Array.from({ length }, (_, index) => (first + index) * step);
}

function labels(values) {
  const short = values.map((value) =>
    Math.abs(value) >= 1e4 && Math.abs(value) < 1e15 ? SHORT.format(value) : number(value),
  );
  return new Set(short).size === short.length
    ? short
    : values.map((value) => String(Number(value.toPrecision(7))));
}

function scales({ steps, values }, width, logarithmic) {
  const lift = (value) =>
    value == null || (logarithmic && value <= 0) ? null : logarithmic ? Math.log10(value) : value;
  const lifted = values.map(lift);
  const finite = lifted.filter((value) => value != null);
  let [low, high] = finite.length ? [Math.min(...finite), Math.max(...finite)] : [0, 1];
  const margin = (high - low) * 0.06 || Math.abs(high) * 0.1 || 1;
  [low, high] = [low - margin, high + margin];
  const first = steps[0] ?? 0;
  const span = steps.at(-1) - first || 1;
  const x = (step) => LEFT + ((step - first) / span) * (width - LEFT - RIGHT);
  const y = (value) => TOP + ((high - value) / (high - low)) * (HEIGHT - TOP - BOTTOM) || TOP;
  let marks = ticks(low, high, 6.5, logarithmic && high - low > 2 ? 1 : 0);
  if (logarithmic)
    marks = marks.map((mark) => Number((10 ** mark).toPrecision(high - low > 0.3 ? 1 : 4)));
  marks = [...new Set(marks)].filter((mark) => lift(mark) >= low && lift(mark) <= high);
  const stepMarks = ticks(first, first + span, Math.max(2, Math.floor(width / 80)), 1);
  return { x, y, lifted, marks, markY: (mark) => y(lift(mark)), stepMarks };
}

function plot({ steps, attempts, values }, { x, y, lifted, marks, markY, stepMarks }, width) {
  const floor = HEIGHT - BOTTOM;
  let path = "";
  let gaps = "";
  lifted.forEach((value, index) => {
    const at = x(steps[index]).toFixed(1);
    if (value != null)
      path += `${lifted[index - 1] == null ? "M" : "L"}${at} ${y(value).toFixed(1)}h0`;
    else if (values[index] == null) gaps += `M${at} ${floor}v-6`;
  });
  const resumes = steps
    .map((_, index) => index)
    .filter((i) => i && attempts[i] !== attempts[i - 1]);
  const [across, along] = [labels(marks), labels(stepMarks)];
  return [
    marks.map((mark, index) => [
      h("line.grid", { x1: LEFT, x2: width - RIGHT, y1: markY(mark), y2: markY(mark) }),
      h("text", { x: LEFT - 8, y: markY(mark) + 4, "text-anchor": "end" }, across[index]),
    ]),
    stepMarks.map((mark, index) =>
      h("text", { x: x(mark), y: HEIGHT - 5, "text-anchor": "middle" }, along[index]),
    ),
    resumes.map((index) => {
      const at = x(steps[index]);
      const text =
        resumes.length < 7 &&
        h("text", { x: at, y: TOP - 4, "text-anchor": "middle" }, `#${attempts[index]}`);
      return [h("line.resume", { x1: at, x2: at, y1: TOP, y2: floor }), text];
    }),
    h("path.curve", { d: path }),
    h("path.gaps", { d: gaps }),
    steps.length <= MOST_DOTS &&
      lifted.map(
        (value, index) =>
          value != null && h("circle.dot", { cx: x(steps[index]), cy: y(value), r: 2.5 }),
      ),
  ];
}

export function chart(name, order, zoom) {
  const [drawing, overlay] = [h("g"), h("g")];
  const svg = h("svg", { height: HEIGHT, tabindex: 0, role: "img" }, drawing, overlay);
  const reading = h("span.reading.push.nowrap");
  const caption = h("figcaption.line", h("b.clip", { title: name }, name), reading);
  const element = h("figure.chart", { class: `colour-${order % 8}` }, caption, svg);
  let series, logarithmic, scale, at, dragFrom;

  function draw(given = series, log = logarithmic) {
    [series, logarithmic] = [given, log];
    const width = svg.clientWidth || 400;
    scale = scales(series, width, logarithmic);
    svg.setAttribute(
      "aria-label",
      `${name}: ${counted(series.total_points, "point")}. The arrow keys read them.`,
    );
    patch(drawing, plot(series, scale, width));
    point(at);
  }

  /** With no index, the caption has the last value. */
  function point(index) {
    const { steps, values, attempts, times } = series;
    at = index == null || !steps.length ? null : Math.max(0, Math.min(steps.length - 1, index));
    const shown = at ?? steps.length - 1;
    const where = `step ${count(steps[shown])}${at == null ? "" : ` · #${attempts[at]} · ${moment(times[at])}`}`;
    patch(
      reading,
      steps.length
        ? [h("span.muted.small", where), " ", h("b", number(values[shown]))]
        : "No points",
    );
    if (at == null) return patch(overlay);
    const x = scale.x(steps[at]);
    const from = dragFrom == null ? x : scale.x(dragFrom);
    patch(
      overlay,
      h("rect.cursor", {
        x: Math.min(x, from),
        width: Math.abs(x - from) || 1,
        y: TOP,
        height: HEIGHT - TOP - BOTTOM,
      }),
      scale.lifted[at] != null &&
        h("circle.dot.ring", { cx: x, cy: scale.y(scale.lifted[at]), r: 4 }),
    );
  }

  function nearest({ clientX }) {
    const x = clientX - svg.getBoundingClientRect().left;
    const distances = series.steps.map((step) => Math.abs(scale.x(step) - x));
    return distances.indexOf(Math.min(...distances));
  }

  svg.onpointermove = (event) => point(nearest(event));
  svg.onpointerleave = svg.onblur = () => {
    dragFrom = null;
    point(null);
  };
  svg.onpointerdown = (event) => {
    dragFrom = series.steps[nearest(event)];
  };
  svg.onpointerup = (event) => {
    const ends = [dragFrom, series.steps[nearest(event)]];
    dragFrom = null;
    if (ends[0] != null && Math.abs(scale.x(ends[0]) - scale.x(ends[1])) > 8)
      zoom(ends.sort((a, b) => a - b));
  };
  svg.onkeydown = (event) => {
    const { steps } = series;
    const [now, by] = [at ?? steps.length - 1, event.shiftKey ? 20 : 1];
    const to = { ArrowLeft: now - by, ArrowRight: now + by, Home: 0, End: steps.length - 1 }[
      event.key
    ];
    const reach = Math.ceil((steps.at(-1) - steps[0]) / 8) || 1;
    if (event.ctrlKey || event.metaKey || event.altKey) return;
    if (to !== undefined) point(to);
    else if (event.key === "+" && steps.length)
      zoom([Math.max(0, steps[now] - reach), steps[now] + reach]);
    else if (["-", "Escape"].includes(event.key)) zoom(null);
    else return;
    // Only now, since it would also speak each new value of a running job.
    reading.setAttribute("aria-live", "polite");
    event.preventDefault();
  };
  new ResizeObserver(() => series && draw()).observe(element);
  return { element, draw };
}
