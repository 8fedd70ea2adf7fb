// A sweep's jobs, best first.

import { call, poll } from "./api.js";
import { h, memo, patch } from "./dom.js";
import { count, duration, number } from "./format.js";
import { heading, jobLink, pill, problem, table } from "./parts.js";

export function show(main, _me, sweep_id) {
  async function refresh() {
    const { sweep } = await call("GetSweep", { sweep_id });
    document.title = `${sweep.name} ${sweep.id} · yarn-gpu`;
    patch(
      main,
      h(
        "header.title",
        h("h1.clip", sweep.name),
        h("span.mono.muted", sweep.id),
        pill(sweep.state),
      ),
      h("p.lead", sweep.message),
      memo("jobs", [sweep.jobs, sweep.best_job_id], () => ranking(sweep)),
    );
  }
  return poll(2000, refresh, (error) => patch(main, problem(error.message))).first;
}

function ranking({ jobs, best, best_job_id }) {
  const names = [...new Set(jobs.flatMap((job) => Object.keys(job.params)))];
  const value = ({ progress }) =>
    progress &&
    Object.hasOwn(progress.metrics, best.metric) &&
    h("b", number(progress.metrics[best.metric]));
  const columns = [
    ["Job", (job) => jobLink(job.id), "nowrap"],
    ["State", (job) => pill(job.state)],
    ...names.map((name) => [
      name,
      (job) => Object.hasOwn(job.params, name) && job.params[name],
      "mono nowrap",
    ]),
    best && [best.metric, value, "number"],
    ["", (job) => job.id === best_job_id && h("span.tag.good", "best"), "wide"],
    ["Step", (job) => job.progress && count(job.progress.step), "number"],
    ["Ran for", (job) => duration(job.run_time ?? 0), "number"],
  ];
  const order = best && `${best.direction === "MAX" ? "Highest" : "Lowest"} ${best.metric} first`;
  return h(
    "section.card",
    { "aria-label": "Jobs" },
    heading("Jobs", h("span.muted", order)),
    table(columns, jobs, (job) => job.id),
  );
}
