// A sweep's jobs, best first, with the curves of those that are ticked.

import { MAX_JOBS, coloursFor, curves } from "../charts/curves.js";
import { fromUrl, listFromUrl, offsetFromUrl, saveInUrl } from "../common/address.js";
import { call, poll } from "../common/api.js";
import { cause } from "../common/causes.js";
import { h, memo, patch } from "../common/dom.js";
import { count, duration, numbers, words } from "../common/format.js";
import {
  cardFor,
  choice,
  compareUrl,
  hasEnded,
  heading,
  jobLink,
  note,
  pager,
  paramsOf,
  pill,
  reportIn,
  stat,
  swatch,
  table,
} from "../common/parts.js";

const ROWS = 50;
const DRAWN_AT_FIRST = 8;
// Of more failed jobs than this, the older ones show only the kind of their failure.
const MAX_FAILURES = 200;
const HIGHER_IS_BETTER = /acc|score|reward|f1|auc|bleu|precision|recall/i;

const orderOf = ({ metric, direction }) =>
  `${direction === "MAX" ? "Highest" : "Lowest"} ${metric}`;

export async function show(main, _me, sweep_id) {
  const [head, notices, card] = [h("div"), h("div"), cardFor("Jobs")];
  let [names, colours, failed] = [[], new Map(), new Map()];
  let sweep, own, failures, drawing;
  const charts = curves((found) => {
    const isFirst = !names.length && found.length;
    names = [...new Set([...names, ...found])];
    if (isFirst) polling.now();
  });

  /** The reader's choice, or the sweep's own, or a guess from its first metric. */
  function ranking() {
    const metric = fromUrl("metric") || own?.metric || names[0];
    const usual =
      metric === own?.metric ? own?.direction : HIGHER_IS_BETTER.test(metric) ? "MAX" : "MIN";
    const chosen = ["MIN", "MAX"].find((each) => each === fromUrl("direction"));
    return metric && { metric, direction: chosen ?? usual };
  }

  function drawnIds() {
    const ids = sweep.jobs.map(({ id }) => id);
    if (fromUrl("jobs"))
      return listFromUrl("jobs")
        .filter((id) => ids.includes(id))
        .slice(0, MAX_JOBS);
    return sweep.jobs
      .filter((job) => job.run_time != null)
      .slice(0, DRAWN_AT_FIRST)
      .map(({ id }) => id);
  }

  function change(values) {
    saveInUrl(values);
    draw();
    polling.now();
  }

  function draw() {
    const ids = drawnIds();
    colours = coloursFor(ids, colours);
    document.title = `${sweep.name} ${sweep.id} · yarn-gpu`;
    patch(head, headline(sweep, ids));
    const shown = [sweep, [...colours], [...failed.keys()], failures, names, location.search];
    patch(
      card,
      memo("jobs", shown, () => jobTable(sweep, { names, colours, failed, change })),
    );
    const lines = sweep.jobs
      .filter(({ id }) => colours.has(id))
      .map((job) => ({
        id: job.id,
        label: paramsOf(job) || job.id,
        colour: colours.get(job.id),
        finished: hasEnded(job) && `${job.run_time}`,
      }));
    drawing = charts.update(lines, { first: sweep.best?.metric });
  }

  async function loadFailures() {
    const now = JSON.stringify(
      sweep.jobs
        .filter(({ state }) => state === "FAILED")
        .map((job) => [job.id, job.run_time])
        .sort(),
    );
    if (now === (failures ?? "[]")) return;
    const { jobs } = await call("ListJobs", {
      sweep_id: sweep.id,
      states: ["JOB_STATE_FAILED"],
      page_size: MAX_FAILURES,
    });
    [failed, failures] = [new Map(jobs.map((job) => [job.id, job])), now];
  }

  async function refresh() {
    if (!sweep) {
      ({ sweep } = await call("GetSweep", { sweep_id }));
      own = sweep.best;
      main.replaceChildren(head, notices, h(".stack", charts.card, card));
      if (fromUrl("metric") || fromUrl("direction")) return refresh();
    } else {
      const best = ranking();
      ({ sweep } = await call("GetSweep", {
        sweep_id: sweep.id,
        best: best && { ...best, direction: `DIRECTION_${best.direction}` },
      }));
    }
    await loadFailures();
    draw();
  }
  main.append(notices);
  const polling = poll(2000, refresh, reportIn(notices));
  await polling.first;
  await drawing;
}

/** Each job's last value of the metric that ranks them, by id, with the digits that tell them apart. */
function valuesOf({ jobs, best }) {
  const reported = jobs.filter((job) => Object.hasOwn(job.progress?.metrics ?? {}, best?.metric));
  const texts = numbers(reported.map((job) => job.progress.metrics[best.metric]));
  return new Map(reported.map(({ id }, index) => [id, texts[index]]));
}

function headline(sweep, ids) {
  const best = sweep.jobs.find(({ id }) => id === sweep.best_job_id);
  const summary =
    best &&
    h(
      "section.stats",
      { "aria-label": "Best job" },
      stat(
        orderOf(sweep.best),
        valuesOf(sweep).get(best.id),
        note(`At step ${count(best.progress.step)}`),
      ),
      stat("Best job", jobLink(best.id), note(paramsOf(best))),
    );
  return [
    h(
      "header.title",
      h("h1", sweep.name),
      h("span.mono.muted", sweep.id),
      pill(sweep.state),
      ids.length > 0 && h("a.button.push", { href: compareUrl(ids) }, "Compare with others"),
    ),
    h("p.lead", sweep.message),
    summary,
  ];
}

function jobTable(sweep, { names, colours, failed, change }) {
  const { jobs, best, best_job_id } = sweep;
  const params = [...new Set(jobs.flatMap((job) => Object.keys(job.params)))];
  const values = valuesOf(sweep);
  const offset = offsetFromUrl("offset") < jobs.length ? offsetFromUrl("offset") : 0;
  const page = jobs.slice(offset, offset + ROWS);

  function tick({ id }) {
    const checked = colours.has(id);
    const others = [...colours.keys()].filter((each) => each !== id);
    // An empty list would mean the usual jobs.
    const onchange = () => change({ jobs: (checked ? others : [...others, id]).join() || "none" });
    const disabled = !checked && colours.size >= MAX_JOBS;
    return [
      h("input", { type: "checkbox", "aria-label": `Draw ${id}`, checked, disabled, onchange }),
      jobLink(id),
      " ",
      checked && swatch(colours.get(id)),
    ];
  }

  function why({ id, state, reason }) {
    if (state === "FAILED" && failed.has(id)) return cause(failed.get(id));
    return ["FAILED", "PENDING"].includes(state) && h("span.muted", words(reason));
  }

  const columns = [
    ["Job", tick, "nowrap bare"],
    ["State", (job) => pill(job.state), "bare"],
    best && [
      best.metric,
      ({ id }) =>
        values.has(id) && [
          id === best_job_id && h("span.tag.good", "best"),
          " ",
          h("b", values.get(id)),
        ],
      "number",
    ],
    ...params.map((name) => [
      name,
      (job) => Object.hasOwn(job.params, name) && job.params[name],
      "mono value",
    ]),
    ["Reason", why, "wide bare"],
    ["Step", (job) => job.progress && count(job.progress.step), "number"],
    ["Ran for", (job) => duration(job.run_time ?? 0), "number"],
  ];
  const metrics = [...new Set([best?.metric, ...names])]
    .filter(Boolean)
    .sort()
    .map((name) => [name, name]);
  const directions = [
    ["MIN", "Lowest first"],
    ["MAX", "Highest first"],
  ];
  return h(
    "div",
    heading(
      "Jobs",
      best &&
        choice("Rank by", metrics, best.metric, (metric) =>
          change({ metric, direction: "", offset: 0 }),
        ),
      best &&
        choice("Order", directions, best.direction, (direction) =>
          change({ direction, offset: 0 }),
        ),
      pager("jobs", { offset, size: ROWS, shown: page.length, total: jobs.length }, (to) =>
        change({ offset: to }),
      ),
    ),
    table(columns, page, (job) => job.id),
  );
}
