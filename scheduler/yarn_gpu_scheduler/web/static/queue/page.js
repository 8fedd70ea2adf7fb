// All jobs, with filters: those that wait, run, are suspended and have ended.

import { listFromUrl, saveInUrl } from "../common/address.js";
import { call } from "../common/api.js";
import { cause } from "../common/causes.js";
import { h, patch } from "../common/dom.js";
import { ago, count, duration } from "../common/format.js";
import {
  ENDS,
  compareUrl,
  empty,
  gpusOf,
  jobLink,
  meter,
  pill,
  runTime,
  sweepUrl,
} from "../common/parts.js";
import { filters } from "./filters.js";
import { list } from "./list.js";
import { waiting } from "./waiting.js";

const ROWS = 10;

export function show(main, me) {
  document.title = "Jobs · yarn-gpu";
  const whose = me.is_operator ? "Everyone's jobs" : "Your jobs. Positions count everyone's.";
  const [compare, nothing] = [h("span.push"), h("div")];
  const common = [
    [
      "Job",
      (job) => [job.attempts.length > 0 && checkbox(job, drawCompare), jobLink(job.id)],
      "nowrap bare",
    ],
    ["Name", name, "name bare"],
    me.is_operator && ["Owner", (job) => job.owner, "nowrap"],
    ["Queue", queue, "nowrap"],
    ["GPUs", (job) => count(gpusOf(job)), "number"],
  ];
  const state = ["State", (job) => pill(job.state), "bare"];
  const ran = ["Ran for", (job) => duration(runTime(job)), "number"];
  const sources = [
    waiting(common),
    found("Running", { RUNNING: ["STARTING", "RUNNING", "STOPPING"] }, "No job is running.", [
      ...common,
      state,
      ["Progress", (job) => (job.state === "RUNNING" ? progress(job) : cause(job)), "wide bare"],
      ran,
    ]),
    found("Suspended", { SUSPENDED: ["SUSPENDED"] }, "", [
      ...common,
      ["Progress", progress, "wide bare"],
      ran,
    ]),
    found("Recent", Object.fromEntries(ENDS.map((end) => [end, [end]])), "No job has ended yet.", [
      ...common,
      state,
      ["How it ended", cause, "wide bare"],
      ran,
      ["Ended", (job) => job.end_time && ago(job.end_time), "number"],
    ]),
  ];
  const lists = sources.map((source) => list(source, drawNothing));

  function drawCompare() {
    const ids = listFromUrl("compare");
    patch(
      compare,
      ids.length > 0 && h("a.button", { href: compareUrl(ids) }, `Compare ${ids.length}`),
    );
  }

  function drawNothing() {
    patch(nothing, lists.every(({ card }) => card.hidden) && empty("No job matches."));
  }

  function filter(values) {
    saveInUrl({
      ...values,
      ...Object.fromEntries(sources.map(({ title }) => [title.toLowerCase(), 0])),
    });
    for (const each of lists) each.now();
  }

  main.append(
    h("header.title", h("h1", "Jobs"), h("span.muted", whose), compare),
    filters(me, filter),
    nothing,
    h(
      ".stack",
      lists.map(({ card }) => card),
    ),
  );
  drawCompare();
  return Promise.all(lists.map(({ first }) => first));
}

function checkbox({ id }, changed) {
  function onchange({ target }) {
    const others = listFromUrl("compare").filter((each) => each !== id);
    saveInUrl({ compare: (target.checked ? [...others, id] : others).join() });
    changed();
  }
  const checked = listFromUrl("compare").includes(id);
  return h("input", { type: "checkbox", "aria-label": `Compare ${id}`, checked, onchange });
}

function name(job) {
  return [
    job.spec.name,
    job.sweep_id && h("a.small.block", { href: sweepUrl(job.sweep_id) }, job.sweep_id),
  ];
}

function queue({ spec }) {
  return [spec.queue, spec.priority ? h("span.muted.small", ` · priority ${spec.priority}`) : ""];
}

function progress({ progress: made }) {
  if (!made) return "";
  if (!made.total_steps) return `Step ${count(made.step)}`;
  const text = h("span.muted.nowrap", `${count(made.step)} of ${count(made.total_steps)}`);
  return h(".line.progress", meter(made.step / made.total_steps, "Progress"), text);
}

/** A source for `list`. `states` gives the jobs' states for each choice of the filter. */
function found(title, states, none, columns) {
  async function load(request, chosen) {
    const wanted = (states[chosen] ?? Object.values(states).flat()).map(
      (state) => `JOB_STATE_${state}`,
    );
    const { jobs, has_more } = await call("FindJobs", { ...request, states: wanted });
    return { jobs, more: has_more };
  }
  return { title, choices: Object.keys(states), none, columns, size: ROWS, load };
}
