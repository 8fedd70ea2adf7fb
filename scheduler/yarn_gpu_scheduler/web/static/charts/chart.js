// One metric of one or more jobs, drawn by uPlot.
// Point or use the arrow keys to read it. Drag or press + to zoom.

import { h, patch } from "../common/dom.js";
import { count, counted, moment, number, numbers, sum } from "../common/format.js";
import { colour, note, swatch } from "../common/parts.js";
import { WHOLE_STEPS, linearRange, logRange, logTicks, tickLabels } from "./axes.js";

const HEIGHT = 200;
// With no more points than this, each gets a dot.
const MAX_DOTS = 30;
const MAX_ATTEMPT_LABELS = 6;
const FONT = "11px system-ui, sans-serif";
// The ticks that stand for the points that cannot be drawn.
const MARKS = [
  { tone: "bad", text: "NaN or infinite", covers: (value) => value == null },
  {
    tone: "warn",
    text: "0 or less, which a log scale cannot show",
    covers: (value, log) => log && value != null && value <= 0,
  },
];

/** A canvas cannot use CSS variables, so this resolves a colour for the present theme. */
function resolved(css) {
  const probe = document.head.appendChild(h("meta", { style: `color: ${css}` }));
  const { color } = getComputedStyle(probe);
  probe.remove();
  return color;
}

function nearest(steps, step) {
  const after = steps.findIndex((each) => each >= step);
  if (after < 0) return steps.length - 1;
  return after && step - steps[after - 1] < steps[after] - step ? after - 1 : after;
}

/** A line that is given to `draw` is a Series with its job's `id`, `label` and `colour`. */
export function chart(name, zoom) {
  const [reading, readings, marks] = [
    h("span.reading.push.nowrap"),
    h("ul.readings"),
    h("p.marks"),
  ];
  const area = h(".plot", { tabindex: 0, role: "img" });
  const caption = h("figcaption.line", h("b.clip", { title: name }, name), reading);
  const element = h("figure.chart", { "aria-label": name }, caption, area, marks, readings);
  let plot, shape, lines, logarithmic;

  function draw(given, log) {
    [lines, logarithmic] = [given, log];
    const drawable = (value) => (MARKS.some(({ covers }) => covers(value, log)) ? null : value);
    const data = uPlot.join(lines.map(({ steps, values }) => [steps, values.map(drawable)]));
    if (shape === (shape = JSON.stringify([log, lines.map(({ colour }) => colour)])))
      plot.setData(data);
    else {
      plot?.destroy();
      plot = new uPlot(options(), data, area);
    }
    const points = counted(sum(lines.map((line) => line.total_points)), "point");
    area.setAttribute("aria-label", `${name}: ${points}. The arrow keys read them.`);
    const used = MARKS.filter(({ covers }) =>
      lines.some(({ values }) => values.some((value) => covers(value, log))),
    );
    patch(
      marks,
      used.map(({ tone, text }) => h("span", h("i", { class: tone }), text)),
    );
    showReadings();
  }

  function options() {
    const axis = {
      stroke: () => resolved("var(--muted)"),
      font: FONT,
      values: tickLabels,
      ticks: { show: false },
    };
    const widest = (_plot, labels) =>
      14 + 6.5 * Math.max(3, ...(labels ?? []).map((text) => text.length));
    return {
      width: area.clientWidth || 300,
      height: HEIGHT,
      padding: [16, 14, 0, 0],
      legend: { show: false },
      cursor: {
        y: false,
        drag: { setScale: false, dist: 8 },
        bind: { dblclick: () => () => zoom(null) },
      },
      scales: {
        x: {
          time: false,
          range: (_plot, low, high) =>
            low < high ? [low, high] : [(low ?? 1) - 1, (high ?? 1) + 1],
        },
        y: logarithmic ? { distr: 3, range: logRange } : { range: linearRange },
      },
      axes: [
        {
          ...axis,
          size: 26,
          space: 70,
          grid: { show: false },
          incrs: WHOLE_STEPS,
        },
        {
          ...axis,
          size: widest,
          grid: { stroke: () => resolved("var(--line)"), width: 1 },
          ...(logarithmic && { splits: logTicks, filter: (_plot, ticks) => ticks }),
        },
      ],
      series: [
        {},
        ...lines.map((line, index) => ({
          stroke: () => resolved(colour(line.colour)),
          width: 1.6,
          // The line goes on over other jobs' steps, and over the points that are marked instead.
          spanGaps: true,
          points: {
            show: () => lines[index].steps.length <= MAX_DOTS,
            size: 5,
            fill: () => resolved(colour(line.colour)),
          },
        })),
      ],
      hooks: {
        draw: [drawMarks, drawAttempts],
        setCursor: [showReadings],
        setSelect: [zoomToSelection],
      },
    };
  }

  function drawMarks({ ctx, bbox, valToPos }) {
    const size = devicePixelRatio;
    for (const { tone, covers } of MARKS) {
      const before = ctx.fillStyle;
      ctx.fillStyle = resolved(`var(--${tone})`);
      for (const { steps, values } of lines) {
        for (const step of steps.filter((_, index) => covers(values[index], logarithmic)))
          ctx.fillRect(
            valToPos(step, "x", true) - size,
            bbox.top + bbox.height - 3 * size,
            2 * size,
            7 * size,
          );
      }
      ctx.fillStyle = before;
    }
  }

  /** Marks where each later attempt of a single job begins. */
  function drawAttempts({ ctx, bbox, valToPos }) {
    if (lines.length > 1 || lines[0].label) return;
    const { steps, attempts } = lines[0];
    const starts = [...steps.keys()].filter((i) => i && attempts[i] !== attempts[i - 1]);
    ctx.save();
    ctx.strokeStyle = ctx.fillStyle = resolved("var(--muted)");
    Object.assign(ctx, {
      lineWidth: devicePixelRatio,
      textAlign: "center",
      textBaseline: "bottom",
    });
    ctx.setLineDash([3 * devicePixelRatio, 4 * devicePixelRatio]);
    for (const index of starts) {
      const x = valToPos(steps[index], "x", true);
      ctx.stroke(new Path2D(`M${x} ${bbox.top}v${bbox.height}`));
      if (starts.length <= MAX_ATTEMPT_LABELS)
        ctx.fillText(`#${attempts[index]}`, x, bbox.top - 2);
    }
    ctx.restore();
  }

  /** Shows the values at the cursor, or with no cursor the last ones. */
  function showReadings() {
    const step = plot?.data[0][plot.cursor.idx];
    const at = lines.map(({ steps }) => (step == null ? steps.length - 1 : nearest(steps, step)));
    if (!lines[0].label) {
      const [{ steps, values, attempts, times }, index] = [lines[0], at[0]];
      if (!steps.length) return patch(reading, "No points");
      const when = step != null && ` · #${attempts[index]} · ${moment(times[index])}`;
      return patch(
        reading,
        note(`step ${count(steps[index])}`, when),
        " ",
        h("b", number(values[index])),
      );
    }
    const texts = numbers(lines.map(({ values }, line) => values[at[line]]));
    const row = ({ id, label, colour, steps }, line) => {
      const within = step == null ? steps.length : steps[0] <= step && step <= steps.at(-1);
      return h(
        "li",
        { key: id, title: label },
        swatch(colour),
        h("span.clip", label),
        h("b.nowrap", within ? texts[line] : "–"),
      );
    };
    patch(reading, note(step == null ? "last values" : `near step ${count(step)}`));
    patch(readings, lines.map(row));
  }

  function zoomToSelection() {
    const { left, width } = plot.select;
    if (!width) return;
    const [low, high] = [left, left + width].map((x) => plot.posToVal(x, "x"));
    plot.setSelect({ width: 0, height: 0 }, false);
    zoom([Math.max(0, Math.floor(low)), Math.ceil(high)]);
  }

  area.onblur = () => plot.setCursor({ left: -10, top: -10 });
  area.onkeydown = (event) => {
    const steps = plot.data[0];
    const [now, by] = [plot.cursor.idx ?? steps.length - 1, event.shiftKey ? 20 : 1];
    const to = { ArrowLeft: now - by, ArrowRight: now + by, Home: 0, End: steps.length - 1 }[
      event.key
    ];
    const reach = Math.ceil((steps.at(-1) - steps[0]) / 8) || 1;
    if (event.ctrlKey || event.metaKey || event.altKey) return;
    if (to !== undefined && steps.length) {
      const step = steps[Math.max(0, Math.min(steps.length - 1, to))];
      plot.setCursor({ left: plot.valToPos(step, "x"), top: 0 });
    } else if (event.key === "+" && steps.length)
      zoom([Math.max(0, steps[now] - reach), steps[now] + reach]);
    else if (["-", "Escape"].includes(event.key)) zoom(null);
    else return;
    // This is set only now, or a screen reader would speak each new value of a running job.
    for (const part of [reading, readings]) part.setAttribute("aria-live", "polite");
    event.preventDefault();
  };
  new ResizeObserver(() => {
    const width = area.clientWidth;
    if (width && plot && width !== plot.width) plot.setSize({ width, height: HEIGHT });
  }).observe(area);
  return { element, draw, repaint: () => plot?.redraw(false) };
}
