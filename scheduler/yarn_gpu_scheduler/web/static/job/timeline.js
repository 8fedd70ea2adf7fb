// A job's attempts on one axis of time, with the waits between them.

import { errorLine } from "../common/causes.js";
import { h, patch } from "../common/dom.js";
import { counted, duration, moment, plain, seconds, sum, words } from "../common/format.js";
import { button, empty, heading } from "../common/parts.js";

const ROWS = 5;
const PLANNED = ["TIME_SLICE", "SUSPENDED", "PREEMPTED", "DRAINED", "TOKENS_EXPIRING", "RESIZED"];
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
    const sizes = job.attempts.map((attempt) => attempt.workers.length);
    const maxSize = Math.max(...sizes);
    const sizeVaries = job.spec.elastic || sizes.some((size) => size < maxSize);
    const bar = (attempt) => {
      const [start, end] = [seconds(attempt.start_time), seconds(attempt.end_time)];
      const share = (s) => `${((100 * s) / (to - from)).toFixed(2)}%`;
      // A bar's height shows its number of workers.
      const top = (100 * (1 - attempt.workers.length / maxSize)).toFixed(2);
      const style = `left: ${share(start - from)}; width: ${share(Math.max(0, end - start))}; top: ${top}%`;
      const size = sizeVaries ? `, with ${counted(attempt.workers.length, "worker")}` : "";
      const title = `Attempt ${attempt.number}: ${moment(start)} to ${moment(end)}${size}`;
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
          class: sizeVaries && "sized",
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
      shown.length
        ? h(
            "ol.attempts",
            shown.map((attempt) => row(attempt, job.changes, sizeVaries && sizeOf(attempt, sizes))),
          )
        : empty("It has not started."),
    );
  }
  return { card, update };
}

/** The attempt's value of each setting that a resume or an update has changed. */
function settingsOf({ number }, changes) {
  return [...Map.groupBy(changes, ({ key }) => key)].map(([key, own]) => {
    const next = own.find(({ after_attempt }) => after_attempt >= number);
    const value = next ? next.before : own.at(-1).after;
    return h("code.setting", value ? `${key}=${value}` : `no ${key}`);
  });
}

/** Such as "Shrank from 4 to 2 workers". `sizes` has the workers of every attempt. */
function sizeOf({ number }, sizes) {
  const [before, now] = [sizes[number - 2], sizes[number - 1]];
  if (!before || before === now) return counted(now, "worker");
  return `${now > before ? "Grew" : "Shrank"} from ${before} to ${counted(now, "worker")}`;
}

function row(attempt, changes, size) {
  const ranks = sum(attempt.workers.map((worker) => worker.ranks));
  const gpus = sum(attempt.workers.map((worker) => worker.gpus.length));
  const error = errorLine(attempt);
  const nodes = [...new Set(attempt.workers.map((worker) => worker.node))];
  const more = nodes.length > NODES_NAMED ? ` and ${nodes.length - NODES_NAMED} more` : "";
  const start = seconds(attempt.start_time);
  const facts = [
    size,
    `${counted(ranks, "rank")}${gpus ? ` and ${counted(gpus, "GPU")}` : ""} on ${nodes.slice(0, NODES_NAMED).join(", ")}${more}`,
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
      facts.filter(Boolean).join(" · "),
      changes.length > 0 && h("span.block", settingsOf(attempt, changes)),
      error && h("span.mono.error.clamp", error),
      [attempt.message, ...attempt.warnings].map(
        (text) => text && h("span.muted.small.block", plain(text)),
      ),
    ),
    h("span.muted.nowrap", `${moment(start)} · ${duration(attempt.run_time)}`),
  );
}
