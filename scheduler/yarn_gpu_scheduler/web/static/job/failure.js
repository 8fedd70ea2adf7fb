// Why a job failed, and what to do next.

import { errorLine, failedAttempt } from "../common/causes.js";
import { h } from "../common/dom.js";
import { plain } from "../common/format.js";
import { cardFor, runTime } from "../common/parts.js";

const CODE_AT_FAULT = ["RANK_FAILED", "LAUNCH_FAILED", "STALLED", "NO_PROGRESS"];

/** Returns a higher time limit that a resume accepts in a queue whose maximum is `maxS`. */
export function longerLimit(job, maxS) {
  // A job with no checkpoint starts over, so it needs more than its old limit once again.
  const moreS = job.time_limit * (job.checkpoint ? 1 : 2);
  // The maximum counts from the resume. Waits for the store are run time, but use up no limit.
  const allowedS = Math.min(job.time_limit, runTime(job)) + (maxS ?? Infinity);
  const limitS = Math.floor(Math.min(runTime(job) + moreS, allowedS));
  return limitS - runTime(job) < 120 ? `${limitS}s` : `${Math.floor(limitS / 60)}m`;
}

/** Returns the advice, and the options of `yarn-gpu resume` that follow it. */
function nextStep(job, queue) {
  if (job.reason === "TIME_LIMIT" && job.time_limit)
    return [
      "Give it more time. The limit counts all attempts.",
      ` --set time_limit=${longerLimit(job, queue?.max_time_limit)}`,
    ];
  if (job.reason === "OUT_OF_MEMORY" && job.groups[0].role)
    return ["Give that worker's role more memory.", " --set roles.ROLE.resources.memory=SIZE"];
  if (job.reason === "OUT_OF_MEMORY")
    return [
      "Give each worker more memory.",
      ` --set resources.memory=${2 * job.worker_resources.memory_mib}MiB`,
    ];
  if (CODE_AT_FAULT.includes(job.reason))
    return [
      "Fix the code, and resume the job with it. To change a setting, add --set KEY=VALUE.",
      " --update-code",
    ];
  return ["Resume the job once that cause is gone.", ""];
}

export function failure(job, queues) {
  const attempt = failedAttempt(job);
  const [error, lines] = [errorLine(attempt), attempt?.failure?.last_lines.map(plain) ?? []];
  const queue = queues?.find(({ name }) => name === job.spec.queue);
  const [advice, options] = nextStep(job, queue);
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
