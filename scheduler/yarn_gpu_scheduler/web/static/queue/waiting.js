// The waiting jobs in the queue's order, with their reasons and start estimates.

import { call, poll, wasRefused } from "../common/api.js";
import { h, patch } from "../common/dom.js";
import { ago, count, startEstimate, words } from "../common/format.js";

const ROWS = 25;
const ESTIMATE_KEPT_MS = 20000;

/** Returns a source for `list`. */
export function waiting(common) {
  const estimates = new Map();
  let [jobs, polling] = [[], null];

  function starts(job) {
    const { why } = estimates.get(job.id) ?? {};
    if (!why) return h("span.muted", "…");
    const [estimate, basis] = startEstimate(why);
    const headline = why.start_time ? estimate : h("span.muted", estimate);
    return [headline, h("span.muted.small.block", basis)];
  }

  async function load(request) {
    const { rows, total } = await call("ListQueue", request);
    jobs = rows.map(({ job, position }) => ({ ...job, position }));
    for (const id of estimates.keys()) if (!jobs.some((job) => job.id === id)) estimates.delete(id);
    return { jobs, total };
  }

  /** An estimate simulates the queue, which is costly, so only the visible rows get one. */
  async function estimate(card) {
    for (const row of card.querySelectorAll("tbody tr")) {
      const { top, bottom } = row.getBoundingClientRect();
      const known = estimates.get(row.key);
      const job = jobs.find(({ id }) => id === row.key);
      const basis = `${job?.position} ${job?.reason}`;
      const fresh = known?.basis === basis && Date.now() - known.at < ESTIMATE_KEPT_MS;
      if (!job || fresh || bottom < 0 || top > innerHeight) continue;
      const why = await call("ExplainJob", { job_id: job.id }).catch((error) => {
        if (!wasRefused(error)) throw error;
        return { no_estimate: error.message };
      });
      estimates.set(job.id, { why, basis, at: Date.now() });
      patch(row.querySelector(".estimate"), starts(job));
    }
  }

  const columns = [
    ["#", (job) => (job.position ? count(job.position) : "–"), "number"],
    ...common,
    [
      "Why it waits",
      (job) => [h("b", words(job.reason)), h("span.muted.block", job.message)],
      "wide bare",
    ],
    ["Starts", starts, "estimate"],
    ["Submitted", (job) => ago(job.submit_time), "number"],
  ];
  return {
    title: "Waiting",
    choices: ["PENDING"],
    none: "No job is waiting.",
    columns,
    size: ROWS,
    load,
    drawn: (card) => (polling ??= poll(500, () => estimate(card))),
  };
}
