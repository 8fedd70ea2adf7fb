// One job: what it is doing, and its panels.

import { curves } from "../charts/curves.js";
import { call, events, poll } from "../common/api.js";
import { h, patch } from "../common/dom.js";
import { ago, count, counted, duration, plain, startEstimate } from "../common/format.js";
import {
  compareUrl,
  gpusOf,
  hasEnded,
  meter,
  note,
  pill,
  reportIn,
  runTime,
  stat,
  sweepUrl,
} from "../common/parts.js";
import { checkpoints } from "./checkpoints.js";
import { controls } from "./controls.js";
import { details } from "./details.js";
import { failure } from "./failure.js";
import { gpuUse } from "./gpu_use.js";
import { logs } from "./logs.js";
import { outputs } from "./outputs.js";
import { sweep } from "./sweep.js";
import { timeline } from "./timeline.js";

export async function show(main, _me, named) {
  let job, panels, why, queues, loaded, explaining;
  const [head, problems] = [h("div"), h("div")];
  const stats = h("section.stats", { "aria-label": "Summary" });
  const actions = controls((changed) => {
    job = changed ?? job;
    draw();
    polling.now();
  });

  function draw() {
    document.title = `${job.spec.name} ${job.id} · yarn-gpu`;
    patch(head, headline(job, actions.buttons(job)), actions.notice(job), notices(job, queues));
    patch(stats, summary(job, why));
    return Promise.all(panels.map((panel) => panel.update(job)));
  }

  function layOut() {
    // A name or "last" may come to mean another job.
    history.replaceState(null, "", `/jobs/${job.id}`);
    const wide = [timeline(), metrics(), logs(job.id)];
    const side = [gpuUse(), checkpoints(job.id), outputs(job.id), sweep(job), details()];
    const cards = (some) => some.map((panel) => panel.card);
    main.replaceChildren(
      head,
      problems,
      stats,
      h(".columns", h(".stack", cards(wide)), h("aside.stack", cards(side))),
    );
    panels = [...wide, ...side];
    explaining = poll(10000, async () => {
      why = job.state === "PENDING" ? await call("ExplainJob", { job_id: job.id }) : null;
      patch(stats, summary(job, why));
    });
    events.addEventListener("connection", draw);
  }

  async function refresh() {
    const before = job;
    ({ job } = await call("GetJob", { job_id: job?.id ?? named }));
    if (job.reason === "TIME_LIMIT") queues ??= (await call("ListQueues", { page_size: 1 })).queues;
    if (!panels) layOut();
    else if (job.state !== before.state) explaining.now();
    const drawn = draw();
    loaded ??= drawn;
  }

  function failed(error) {
    document.title = "Job · yarn-gpu";
    polling.end();
    const title = error.reason === "NOT_OWNER" ? "This job is not yours" : "No such job";
    const queue = h("a", { href: "/queue" }, "See your jobs");
    main.replaceChildren(
      h("section.card.lone", h("h1", title), h("p", { role: "alert" }, error.message), queue),
    );
  }

  main.append(problems);
  const polling = poll(1000, refresh, (error) => {
    if (error?.reason === "NOT_A_JOB") location.replace(sweepUrl(named));
    else if (["NOT_OWNER", "JOB_NOT_FOUND"].includes(error?.reason)) failed(error);
    else reportIn(problems)(error);
  });
  await polling.first;
  await loaded;
}

function metrics() {
  const { card, update } = curves();
  return {
    card,
    update: (job) =>
      update([{ id: job.id, finished: hasEnded(job) && job.end_time }], {
        first: job.spec.checkpoint?.best?.metric,
        attempts: job.attempts.length,
      }),
  };
}

function headline(job, buttons) {
  return h(
    "header.title",
    { key: "title" },
    h("h1", job.spec.name),
    h("span.mono.muted.nowrap", job.id),
    h("span", { role: "status", "aria-label": "State" }, pill(job.state)),
    h("span.line.push", h("a.button", { href: compareUrl([job.id]) }, "Compare"), buttons),
  );
}

function notices(job, queues) {
  return [
    job.state === "FAILED" ? failure(job, queues) : job.message && h("p.lead", plain(job.message)),
    job.warnings.map((warning) => h("p.notice", warning)),
  ];
}

function workersOf({ spec, workers, groups }) {
  const all = counted(workers, "worker");
  if (groups[0].role) return `${all} in ${counted(groups.length, "role")}`;
  return `On ${all}${spec.elastic ? ` · elastic, ${spec.min_workers} to ${spec.workers}` : ""}`;
}

function summary(job, why) {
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
      note(workersOf(job)),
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
