// One job: what it is doing, and the controls.

import { call, poll } from "./api.js";
import { curves } from "./curves.js";
import { h, patch } from "./dom.js";
import { ago, count, counted, duration, startEstimate } from "./format.js";
import { logs } from "./logs.js";
import { checkpoints, details, gpuUse, outputs, sweep } from "./panels.js";
import {
  button,
  gpusOf,
  hasEnded,
  meter,
  pill,
  problem,
  runTime,
  stat,
  sweepUrl,
} from "./parts.js";
import { timeline } from "./timeline.js";

export async function show(main, _me, named) {
  let job, panels, why, refusal, acting;
  const head = h("div");
  const stats = h("section.stats", { "aria-label": "Summary" });

  async function act(name) {
    if (acting || (name === "CancelJob" && !(await confirmCancel(job)))) return;
    const rerun = name === "ResumeJob" && job.state === "SUCCEEDED" && !job.checkpoint;
    if (rerun && !(await confirmRerun(job))) return;
    acting = true;
    try {
      ({ job } = await call(name, { job_id: job.id, ...(rerun && { from_start: true }) }));
      refusal = null;
    } catch (error) {
      refusal = error.message;
    }
    acting = false;
    draw();
    polling.now();
  }

  function draw() {
    document.title = `${job.spec.name} ${job.id} · yarn-gpu`;
    patch(head, headline(job, act), refusal && problem(refusal), notices(job));
    patch(stats, summary(job, why));
    return Promise.all(panels.map((panel) => panel.update(job)));
  }

  function layOut() {
    // A name or "last" may come to mean another job.
    history.replaceState(null, "", `/jobs/${job.id}`);
    const wide = [timeline(), curves(job.id), logs(job.id)];
    const side = [gpuUse(), checkpoints(job.id), outputs(job.id), sweep(job), details()];
    const cards = (some) => some.map((panel) => panel.card);
    main.replaceChildren(
      head,
      stats,
      h(".columns", h(".stack", cards(wide)), h("aside.stack", cards(side))),
    );
    panels = [...wide, ...side];
    poll(10000, async () => {
      why = job.state === "PENDING" ? await call("ExplainJob", { job_id: job.id }) : null;
      patch(stats, summary(job, why));
    });
  }

  async function refresh() {
    const first = !panels;
    ({ job } = await call("GetJob", { job_id: job?.id ?? named }));
    if (!panels) layOut();
    const drawn = draw();
    if (first) loaded = drawn;
  }

  function failed(error) {
    document.title = "Job · yarn-gpu";
    panels = null;
    const title = error.reason === "NOT_OWNER" ? "This job is not yours" : "No such job";
    const queue = h("a", { href: "/queue" }, "See your jobs");
    main.replaceChildren(
      h("section.card.lone", h("h1", title), h("p", { role: "alert" }, error.message), queue),
    );
  }

  let loaded;
  const polling = poll(1000, refresh, (error) => {
    if (error.reason === "NOT_A_JOB") location.replace(sweepUrl(named));
    else if (["NOT_OWNER", "JOB_NOT_FOUND"].includes(error.reason)) failed(error);
    else patch(job ? head : main, problem(error.message));
  });
  await polling.first;
  await loaded;
}

function headline(job, act) {
  const paused = hasEnded(job) || job.state === "SUSPENDED";
  return h(
    "header.title",
    { key: "title" },
    h("h1.clip", { title: job.spec.name }, job.spec.name),
    h("span.mono.muted.nowrap", job.id),
    h("span", { role: "status", "aria-label": "State" }, pill(job.state)),
    h(
      "span.line.push",
      paused
        ? button("Resume", () => act("ResumeJob"), { class: "primary" })
        : button("Suspend", () => act("SuspendJob")),
      !hasEnded(job) && button("Cancel job", () => act("CancelJob"), { class: "danger" }),
    ),
  );
}

function notices(job) {
  const failure = job.state === "FAILED" && job.attempts.at(-1)?.failure;
  return [
    job.message && h("p", { class: job.state === "FAILED" ? "notice bad" : "lead" }, job.message),
    failure?.last_lines?.length > 0 && h("pre.command", failure.last_lines.join("\n")),
    job.warnings.map((warning) => h("p.notice", warning)),
  ];
}

function summary(job, why) {
  const note = (text) => h("span.muted.small", text);
  const { progress, checkpoint } = job;
  const simulated = job.attempts
    .at(-1)
    ?.workers.some(({ gpus }) => gpus.some((gpu) => gpu.simulated));
  const total = progress?.total_steps;
  const limit = job.time_limit ? ` of ${duration(job.time_limit)}` : "";
  const left = progress?.time_left == null ? "" : `About ${duration(progress.time_left)} left`;
  const unsaved = job.unsaved == null ? "" : ` · ${duration(job.unsaved)} unsaved`;
  const waits = job.state === "PENDING" && why;
  const [estimate, basis] = waits ? startEstimate(why) : [];
  return [
    waits &&
      stat(
        why.position ? `Number ${count(why.position)} in the queue` : "Not in the queue yet",
        estimate,
        note(basis),
      ),
    stat(
      "Step",
      progress ? [count(progress.step), total > 0 && h("small", ` of ${count(total)}`)] : "–",
      total > 0 && meter(progress.step / total, "Progress"),
      !progress && note("It has reported none"),
    ),
    stat(
      "Ran for",
      [duration(runTime(job)), h("small", limit)],
      note(left || counted(job.attempts.length, "attempt")),
    ),
    stat(
      simulated ? "Simulated GPUs" : "GPUs",
      count(gpusOf(job)),
      note(`On ${counted(job.workers, "worker")}`),
    ),
    stat(
      "Last checkpoint",
      checkpoint?.name ?? "–",
      note(
        checkpoint
          ? ago(checkpoint.create_time) + unsaved
          : job.spec.checkpoint
            ? "None yet"
            : "It does not save",
      ),
    ),
  ];
}

function confirmCancel(job) {
  return ask({
    label: "Cancel the job",
    question: `Cancel job ${job.id}?`,
    text: job.checkpoint
      ? "It can be resumed from its last checkpoint."
      : "It has no checkpoint, so a resume starts it over.",
    no: "Keep it",
    yes: "Yes, cancel it",
  });
}

function confirmRerun(job) {
  return ask({
    label: "Run the job again",
    question: `Run job ${job.id} again from the start?`,
    text: "It succeeded and has no checkpoint to go on from. Its earlier results are kept.",
    no: "Leave it",
    yes: "Yes, run it again",
  });
}

function ask({ label, question, text, no, yes }) {
  const dialog = h(
    "dialog.card",
    { "aria-label": label },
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
