// The buttons that suspend, resume and cancel a job. Each is offered only where it can work.

import { call, connection } from "../common/api.js";
import { h } from "../common/dom.js";
import { button, hasEnded, problem, runTime } from "../common/parts.js";

const canSuspend = (job) =>
  ["PENDING", "STARTING"].includes(job.state) || (job.state === "RUNNING" && job.grace != null);
// A browser can give neither a higher limit nor the secrets, which an ended job needs again.
const isOutOfTime = (job) =>
  job.time_limit > 0 && (job.reason === "TIME_LIMIT" || runTime(job) >= job.time_limit);
const needsSecrets = (job) => hasEnded(job) && job.spec.secrets?.length > 0;
const startsOver = (job) => job.attempts.length > 0 && !job.checkpoint;

/** `acted` is called after each action, with the job if it has changed. */
export function controls(acted) {
  let acting, refusal;

  async function act(job, name, question, more) {
    if (acting || (question && !(await askUser(question)))) return;
    acting = true;
    let changed;
    try {
      changed = (await call(name, { job_id: job.id, ...more })).job;
      refusal = null;
    } catch (error) {
      refusal = { error, state: job.state };
    }
    acting = false;
    acted(changed);
  }

  function buttons(job) {
    const offer = (label, kind, ...action) =>
      button(label, () => act(job, ...action), {
        key: label,
        class: kind,
        disabled: !connection.reachable,
      });
    const paused = hasEnded(job) || job.state === "SUSPENDED";
    const label = startsOver(job)
      ? "Run again"
      : job.state === "FAILED"
        ? "Resume unchanged"
        : "Resume";
    const isNextStep = ["SUSPENDED", "CANCELLED"].includes(job.state) && !startsOver(job);
    return [
      paused &&
        !isOutOfTime(job) &&
        !needsSecrets(job) &&
        offer(label, isNextStep && "primary", "ResumeJob", resumeQuestion(job), {
          from_start: startsOver(job) && job.state === "SUCCEEDED",
        }),
      canSuspend(job) && offer("Suspend", null, "SuspendJob"),
      !hasEnded(job) && offer("Cancel job", "danger", "CancelJob", cancelQuestion(job)),
    ];
  }

  /** A refusal is shown only while the state that caused it lasts. */
  function notice(job) {
    const wasOffline = refusal?.error.reason === "UNREACHABLE";
    if (refusal?.state !== job.state || (wasOffline && connection.reachable)) refusal = null;
    return refusal && problem(refusal.error.message);
  }
  return { buttons, notice };
}

function cancelQuestion(job) {
  return {
    question: `Cancel job ${job.id}?`,
    text: job.checkpoint
      ? "It can be resumed from its last checkpoint."
      : "It has no checkpoint, so a resume starts it over.",
    no: "Keep it",
    yes: "Yes, cancel it",
  };
}

function resumeQuestion(job) {
  const kept =
    "Its earlier curves and outputs are kept: choose an attempt under Metrics or Outputs.";
  if (startsOver(job))
    return {
      question: `Run job ${job.id} again from the start?`,
      text: `It has no checkpoint to go on from, and runs with the same code and settings. ${kept}`,
      no: "Leave it",
      yes: "Yes, run it again",
    };
  return (
    job.state === "SUCCEEDED" && {
      question: `Resume job ${job.id}, although it succeeded?`,
      text: `It goes on from ${job.checkpoint?.name}, and repeats what came after that. ${kept}`,
      no: "Leave it",
      yes: "Yes, resume it",
    }
  );
}

function askUser({ question, text, no, yes }) {
  const dialog = h(
    "dialog.card",
    { "aria-label": question },
    h("h2", question),
    h("p", text),
    h(
      ".line",
      button(no, () => dialog.close(), { class: "push", autofocus: true }),
      button(yes, () => dialog.close("yes"), { class: "danger" }),
    ),
  );
  document.body.appendChild(dialog).showModal();
  return new Promise((resolve) => {
    dialog.onclose = () => {
      dialog.remove();
      resolve(dialog.returnValue === "yes");
    };
  });
}
