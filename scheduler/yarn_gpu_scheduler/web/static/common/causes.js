// Finds the error behind a failed attempt or job.

import { h } from "./dom.js";
import { plain } from "./format.js";

// The last line of a traceback, after any prefix such as "[rank0]: ".
const ERROR_LINE =
  /^(\[[^\]]*\]:? *)*([\w.]*(Error|Exception|Exit|Interrupt|Fault)\w*(:|$)|(fatal )?error\b)/i;

/** The line of a failed rank's output that names its error. A warning may come after it. */
export function errorLine(attempt) {
  if (attempt?.end_reason !== "RANK_FAILED" || !attempt.failure) return "";
  const lines = attempt.failure.last_lines.map(plain).filter((line) => line.trim());
  return lines.findLast((line) => ERROR_LINE.test(line)) ?? lines.at(-1) ?? "";
}

/** The attempt that made the job fail, unless it failed between attempts. */
export function failedAttempt(job) {
  const last = job.attempts.at(-1);
  return job.state === "FAILED" && last?.end_reason === job.reason ? last : null;
}

/** A job's message, after its rank's error if it has one. */
export function cause(job) {
  const line = errorLine(failedAttempt(job));
  return [
    line && h("span.clamp.mono.error", { title: line }, line),
    h("span.clamp", { title: plain(job.message) }, plain(job.message)),
  ];
}
