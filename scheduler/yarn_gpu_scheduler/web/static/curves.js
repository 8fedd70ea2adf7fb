// A job's metrics, a chart for each, over all attempts.

import { call, poll } from "./api.js";
import { chart } from "./chart.js";
import { h, patch } from "./dom.js";
import { count } from "./format.js";
import { button, empty, hasEnded, heading, problem } from "./parts.js";

const POINTS = 500;
const CHARTS = 8;

export function curves(job_id) {
  const [controls, notes, grid] = [h("span.line.push"), h("div"), h(".charts")];
  const card = h(
    "section.card",
    { "aria-label": "Metrics" },
    heading("Metrics", controls),
    notes,
    grid,
  );
  const charts = new Map();
  let polling, latest, state, attempts, asked;
  let [range, logarithmic, all] = [null, false, false];

  function zoom(steps) {
    range = steps;
    polling.now();
  }

  function draw() {
    const { series, names, warnings } = latest;
    const toggle = (flip) => () => {
      flip();
      draw();
    };
    patch(
      controls,
      range &&
        button(`Show all steps, not ${count(range[0])}–${count(range[1])}`, () => zoom(null), {
          key: "zoom",
        }),
      series.length > CHARTS &&
        button(
          all ? "Show fewer" : `Show all ${series.length}`,
          toggle(() => (all = !all)),
          { key: "all" },
        ),
      names.length > 0 &&
        button(
          "Log scale",
          toggle(() => (logarithmic = !logarithmic)),
          { key: "log", "aria-pressed": String(logarithmic) },
        ),
    );
    const how = [
      "Values come from ",
      h("code", "run.log"),
      ", or from the job file's ",
      h("code", "metrics"),
      " patterns.",
    ];
    patch(
      notes,
      warnings.map((text) => h("p.notice", text)),
      !names.length && empty("None so far. ", how),
    );
    const shown = series.slice(0, all ? undefined : CHARTS);
    const elements = shown.map(({ name }) => {
      if (!charts.has(name)) charts.set(name, chart(name, charts.size, zoom));
      return charts.get(name).element;
    });
    if (
      elements.length !== grid.children.length ||
      elements.some((each, i) => each !== grid.children[i])
    ) {
      grid.replaceChildren(...elements);
    }
    for (const each of shown) charts.get(each.name).draw(each, logarithmic);
  }

  async function refresh() {
    const request = { job_id, max_points: POINTS, min_step: range?.[0], max_step: range?.[1] };
    const same = asked?.range === range;
    // An ended job logs no more.
    if (same && asked.state === state && asked.attempts === attempts && hasEnded({ state })) return;
    const asking = { range, state, attempts };
    const answer = await call("GetMetrics", {
      ...request,
      known_version: same ? latest.version : "",
    });
    asked = asking;
    if (answer.unchanged) return;
    latest = answer;
    draw();
  }

  function update(job) {
    [state, attempts] = [job.state, job.attempts.length];
    polling ??= poll(2000, refresh, (error) => patch(notes, problem(error.message)));
    return polling.first;
  }
  return { card, update };
}
