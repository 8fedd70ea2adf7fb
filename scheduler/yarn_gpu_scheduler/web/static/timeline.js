// A job's attempts on one axis of time, with the waits between them.

import { h, patch } from "./dom.js";
import { counted, duration, moment, seconds, words } from "./format.js";
import { button, empty, heading } from "./parts.js";

const ROWS = 5;
const PLANNED = ["TIME_SLICE", "SUSPENDED", "PREEMPTED", "DRAINED", "TOKENS_EXPIRING"];
const NODES_NAMED = 3;

function kindOf({ end_reason: reason }) {
  if (!reason) return "running";
  if (PLANNED.includes(reason)) return "stopping";
  return { COMPLETED: "succeeded", CANCELLED: "cancelled" }[reason] ?? "failed";
}

export function timeline() {
  const card = h("section.card", { "aria-label": "Attempts" });
  let all = false;

  function update(job) {
    const from = seconds(job.submit_time);
    const to = Math.max(
      seconds(job.end_time),
      from + 1,
      ...job.attempts.map((a) => seconds(a.start_time)),
    );
    const bar = (attempt) => {
      const [start, end] = [seconds(attempt.start_time), seconds(attempt.end_time)];
      const share = (s) => `${((100 * s) / (to - from)).toFixed(2)}%`;
      const style = `left: ${share(start - from)}; width: ${share(Math.max(0, end - start))}`;
      const title = `Attempt ${attempt.number}: ${moment(start)} to ${moment(end)}`;
      return h("span.span", { class: kindOf(attempt), style, title }, attempt.number);
    };
    const shown = job.attempts.slice(all ? 0 : -ROWS).reverse();
    const toggle = () => {
      all = !all;
      update(job);
    };
    patch(
      card,
      heading(
        "Attempts",
        job.attempts.length > ROWS &&
          button(all ? "Show the last" : `Show all ${job.attempts.length}`, toggle),
      ),
      h(
        ".track",
        {
          role: "img",
          "aria-label": `${counted(job.attempts.length, "attempt")} in ${duration(to - from)}`,
        },
        job.attempts.map(bar),
      ),
      h(
        ".line.muted.small",
        h("span", `Submitted ${moment(from)}`),
        h("span.push", job.end_time ? `Ended ${moment(to)}` : "Now"),
      ),
      shown.length ? h("ol.attempts", shown.map(row)) : empty("It has not started."),
    );
  }
  return { card, update };
}

function row(attempt) {
  const nodes = [...new Set(attempt.workers.map((worker) => worker.node))];
  const more = nodes.length > NODES_NAMED ? ` and ${nodes.length - NODES_NAMED} more` : "";
  const start = seconds(attempt.start_time);
  const story = [
    `On ${nodes.slice(0, NODES_NAMED).join(", ")}${more}`,
    attempt.resumed_from && `from ${attempt.resumed_from}`,
    attempt.saved && `saved ${attempt.saved}`,
  ];
  return h(
    "li",
    { key: `attempt ${attempt.number}` },
    h("b", attempt.number),
    h("span", h("span.pill", { class: kindOf(attempt) }, words(attempt.end_reason ?? "RUNNING"))),
    h(
      "span",
      story.filter(Boolean).join(" · "),
      [attempt.message, ...attempt.warnings].map(
        (text) => text && h("span.muted.small.block", text),
      ),
    ),
    h("span.muted.nowrap", `${moment(start)} · ${duration(attempt.run_time)}`),
  );
}
