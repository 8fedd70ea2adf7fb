// The metrics of one job or of several, with a chart for each name.

import { call, poll, wasRefused } from "../common/api.js";
import { h, patch } from "../common/dom.js";
import { count } from "../common/format.js";
import { COLOURS, button, cardFor, choice, empty, heading, problem } from "../common/parts.js";
import { chart } from "./chart.js";

export const MAX_JOBS = 20;
const POINTS = 500;
const CHARTS = 8;
// A browser has only six connections to a host.
const CALLS_AT_ONCE = 3;
// Charts come in this order, and then by name.
const FIRST = [/^(train\w*[/_.-])?loss$/i, /loss/i, /acc|score|reward|perplexity|f1|auc/i];

function inOrder(names, first) {
  const rank = (name) =>
    name === first ? -1 : [...FIRST, /^/].findIndex((each) => each.test(name));
  return [...new Set(names)].sort().sort((a, b) => rank(a) - rank(b));
}

/**
 * Returns a card and its `update`, which takes a list of jobs. Each job has an `id`, and among
 * several also a `label` and a `colour`. A job that has ended has `finished`, a value that changes
 * if it runs and ends again. `onNames` is called with the metrics' names after each change.
 */
export function curves(onNames = () => {}) {
  const [controls, notes, grid] = [h("span.line"), h("div"), h(".charts")];
  const filter = h("input", {
    type: "search",
    placeholder: "Metric",
    "aria-label": "Filter the metrics",
    hidden: true,
    oninput: () => polling.now(),
  });
  const card = cardFor("Metrics");
  card.append(heading("Metrics", h("span.line.push", filter, controls)), notes, grid);
  const charts = new Map();
  // For each job: its last answer or refusal, and the request that got it.
  const known = new Map();
  let polling, drawn;
  let [jobs, hints] = [[], {}];
  const view = { range: null, logarithmic: false, all: false, lastAttempt: "" };

  function change(values) {
    Object.assign(view, values);
    draw();
    polling.now();
  }

  const names = () =>
    inOrder(
      jobs.flatMap(({ id }) => known.get(id)?.answer?.names ?? []),
      hints.first,
    );
  const matching = () =>
    names().filter((name) => name.toLowerCase().includes(filter.value.trim().toLowerCase()));
  const wanted = () => matching().slice(0, view.all ? undefined : CHARTS);

  function drawControls() {
    const { range, logarithmic, all, lastAttempt } = view;
    const earlier = Array.from({ length: (hints.attempts ?? 1) - 1 }, (_, index) => [
      `${index + 1}`,
      `As after attempt ${index + 1}`,
    ]);
    filter.hidden = names().length <= CHARTS && !filter.value;
    patch(
      controls,
      range &&
        button(
          `Show all steps, not ${count(range[0])}–${count(range[1])}`,
          () => change({ range: null }),
          { key: "zoom" },
        ),
      earlier.length > 0 &&
        choice("Curves of attempts", [["", "Latest"], ...earlier], lastAttempt, (value) =>
          change({ lastAttempt: value, range: null }),
        ),
      matching().length > CHARTS &&
        button(all ? "Show fewer" : `Show all ${matching().length}`, () => change({ all: !all }), {
          key: "all",
        }),
      names().length > 0 &&
        button("Log scale", () => change({ logarithmic: !logarithmic }), {
          key: "log",
          "aria-pressed": String(logarithmic),
        }),
    );
  }

  function drawNotes() {
    const how = [
      "Values come from ",
      h("code", "run.log"),
      ", or from the job file's ",
      h("code", "metrics"),
      " patterns.",
    ];
    const said = jobs.map(({ id, label }) => {
      const { answer, refusal } = known.get(id) ?? {};
      const prefix = label ? `${id}: ` : "";
      return [
        refusal && problem(prefix + refusal),
        answer?.warnings.map((text) => h("p.notice", prefix + text)),
      ];
    });
    const none = !jobs.length
      ? "Choose the jobs to draw."
      : names().length
        ? "No metric matches."
        : ["None so far. ", how];
    patch(notes, said, !wanted().length && empty(none));
  }

  function draw() {
    drawControls();
    drawNotes();
    const shown = wanted().flatMap((name, order) => {
      const lines = jobs.flatMap((job) => {
        const series = known.get(job.id)?.answer?.series.find((each) => each.name === name);
        return series ? { colour: order % COLOURS, ...job, ...series } : [];
      });
      if (!charts.has(name))
        charts.set(
          name,
          chart(name, (range) => change({ range })),
        );
      return lines.length ? { ...charts.get(name), lines } : [];
    });
    if (
      shown.length !== grid.children.length ||
      shown.some(({ element }, i) => element !== grid.children[i])
    )
      grid.replaceChildren(...shown.map(({ element }) => element));
    for (const each of shown) each.draw(each.lines, view.logarithmic);
  }

  /** Returns whether anything has changed. Only the charts in view get their points. */
  async function load({ id, finished }, shown) {
    const request = {
      job_id: id,
      // No name would mean all of them, and no metric has an empty one.
      names: shown.length ? shown : [""],
      max_points: POINTS,
      min_step: view.range?.[0],
      max_step: view.range?.[1],
      last_attempt: view.lastAttempt || undefined,
    };
    const [asked, before] = [JSON.stringify([request, finished]), known.get(id)];
    const same = before?.asked === asked;
    if (same && finished) return false;
    try {
      const answer = await call("GetMetrics", {
        ...request,
        known_version: same ? before.answer.version : "",
      });
      if (!answer.unchanged) known.set(id, { asked, answer });
      return !answer.unchanged;
    } catch (error) {
      if (!wasRefused(error)) throw error;
      known.set(id, { answer: before?.answer, refusal: error.message });
      return true;
    }
  }

  async function refresh() {
    let [changed, shown] = [false, null];
    // The answers name all the metrics, which can change the ones that are wanted.
    while (shown?.join("\n") !== (shown = wanted()).join("\n")) {
      const left = [...jobs];
      const work = async () => {
        while (left.length) if (await load(left.shift(), shown)) changed = true;
      };
      await Promise.all(Array.from({ length: CALLS_AT_ONCE }, work));
    }
    const drawing = JSON.stringify([jobs, hints, shown]);
    if (changed || drawn !== drawing) draw();
    drawn = drawing;
    if (changed) onNames(names());
  }

  /** `first` names the metric that comes first, and `attempts` counts those of a single job. */
  function update(given, newHints = {}) {
    const changed = JSON.stringify([jobs, hints]) !== JSON.stringify([given, newHints]);
    [jobs, hints] = [given, newHints];
    for (const id of known.keys()) if (!jobs.some((job) => job.id === id)) known.delete(id);
    if (polling) return changed ? polling.now() : polling.first;
    return (polling = poll(2000, refresh)).first;
  }

  const repaint = () => charts.forEach((each) => each.repaint());
  matchMedia("(prefers-color-scheme: dark)").addEventListener("change", repaint);
  new MutationObserver(repaint).observe(document.documentElement, {
    attributeFilter: ["data-theme"],
  });
  return { card, update };
}

/** Returns a colour for each id. A job keeps the one that it has in `earlier`. */
export function coloursFor(ids, earlier) {
  const colours = new Map([...earlier].filter(([id]) => ids.includes(id)));
  for (const id of ids.filter((each) => !colours.has(each))) {
    const taken = new Set(colours.values());
    colours.set(
      id,
      [...ids.keys()].find((index) => !taken.has(index)),
    );
  }
  return colours;
}
