// Why a job failed, and what to do next.

import { errorLine, failedAttempt } from "../common/causes.js";
import { h } from "../common/dom.js";
import { plain } from "../common/format.js";
import { cardFor } from "../common/parts.js";

const CODE_AT_FAULT = ["RANK_FAILED", "LAUNCH_FAILED", "STALLED", "NO_PROGRESS"];

/** Returns the advice, and the options of `yarn-gpu resume` that follow it. */
function nextStep(job) {
  if (job.reason === "TIME_LIMIT" && job.time_limit)
    return [
      "Give it more time. The limit counts all attempts.",
      ` --set time_limit=${Math.ceil(job.time_limit / 30)}m`,
    ];
  if (job.reason === "OUT_OF_MEMORY")
    return [
      "Give each worker more memory.",
      ` --set resources.memory=${2 * job.worker_resources.memory_mib}MiB`,
    ];
  if (job.reason === "AFTER_UNMET")
    return [
      "To run it without the jobs that it waited for, drop that condition.",
      " --set after=null",
    ];
  if (CODE_AT_FAULT.includes(job.reason))
    return [
      "Fix the code, and resume the job with it. To change a setting, add --set KEY=VALUE.",
      " --update-code",
    ];
  return ["Resume the job once that cause is gone.", ""];
}

export function failure(job) {
  const attempt = failedAttempt(job);
  const [error, lines] = [errorLine(attempt), attempt?.failure?.last_lines.map(plain) ?? []];
  const [advice, options] = nextStep(job);
  const card = cardFor("Failure", { key: "failure", class: "failure" });
  card.append(
    ...[
      error && h("p.mono.clamp.error", error),
      h("p", plain(job.message)),
      h("p", h("b", "Next step. "), advice),
      h("pre.command", `yarn-gpu resume ${job.id}${options}`),
      lines.length > 0 &&
        h(
          "details",
          h("summary", `The last lines of rank ${attempt.failure.rank}`),
          h("pre.command", lines.join("\n")),
        ),
    ].filter(Boolean),
  );
  return card;
}
