// The side of a job's page: GPU use, checkpoints, outputs, its sweep and its spec.

import { call, download, poll } from "./api.js";
import { h, memo, patch } from "./dom.js";
import { ago, bytes, count, counted, duration, mib, number } from "./format.js";
import { button, empty, facts, heading, jobLink, meter, pill, problem, sweepUrl } from "./parts.js";

const ROWS = 8;
const MOST_GPUS = 16;
const READINGS_KEPT = 120;
// A download passes through the browser's memory.
const MOST_DOWNLOAD_BYTES = 256 << 20;

const cardFor = (title) => h("section.card", { "aria-label": title, hidden: true });
const rest = (total, shown, command) =>
  total > shown && h("p.muted.small", "For the rest: ", h("code", command));

/** A panel that asks again only when `versionOf` the job has changed. */
function fetched(title, versionOf, load) {
  const card = cardFor(title);
  let polling, wanted, loaded;
  async function refresh() {
    const version = wanted;
    if (version === loaded) return;
    const content = await load();
    loaded = version;
    card.hidden = !content;
    patch(card, content);
  }
  function failed(error) {
    card.hidden = false;
    patch(card, heading(title), problem(error.message));
  }
  function update(job) {
    const changed = wanted !== (wanted = JSON.stringify(versionOf(job)));
    if (polling && changed) polling.now();
    return (polling ??= poll(10000, refresh, failed)).first;
  }
  return { card, update };
}

export function gpuUse() {
  const card = cardFor("GPU use");
  const history = new Map();
  let all = false;

  function row({ gpu, label }, use = {}) {
    const { busy_percent: busy, used_memory_mib: used } = use;
    const total = gpu.memory_mib;
    const past = history.get(gpu.uuid) ?? [];
    const points = past.map(
      (value, index) => `${READINGS_KEPT - past.length + index} ${22 - value / 5}`,
    );
    const box = {
      viewBox: `0 0 ${READINGS_KEPT} 24`,
      preserveAspectRatio: "none",
      "aria-hidden": "true",
    };
    const memory = used != null && `${mib(used)}${total ? ` of ${mib(total)}` : ""}`;
    return h(
      "li",
      { key: gpu.uuid, title: `${gpu.model} ${gpu.uuid}` },
      h(
        ".line",
        h("span.clip", label),
        use.idle_for > 0 && h("span.pill.stopping", `Idle for ${duration(use.idle_for)}`),
        h(
          "span.push.nowrap",
          busy == null
            ? h("span.muted", gpu.simulated ? "Simulated, no reading" : "No reading")
            : h("b", `${busy}%`),
        ),
      ),
      busy != null &&
        h(
          ".line",
          meter(busy / 100, `${label} is busy`),
          h("svg.spark", box, h("path.curve", { d: `M${points.join("L") || "0 0"}` })),
        ),
      memory && h("span.muted.small", memory),
    );
  }

  function update(job) {
    const attempt = job.attempts.at(-1);
    const workers = attempt && !attempt.end_time ? attempt.workers : [];
    const gpus = workers.flatMap(({ node, gpus: own }, worker) => {
      // Simulated ones have nothing to tell them apart.
      if (own[0]?.simulated)
        return { gpu: own[0], label: `${node} · ${counted(own.length, "GPU")}` };
      const place = workers.length > 1 ? `${node} · worker ${worker},` : `${node} ·`;
      return own.map((gpu, index) => ({ gpu, label: `${place} GPU ${index}` }));
    });
    const uses = new Map(job.gpu_use.map((use) => [use.uuid, use]));
    for (const { uuid, busy_percent: busy } of job.gpu_use) {
      if (busy != null)
        history.set(
          uuid,
          [...(history.get(uuid) ?? []), Math.min(100, busy)].slice(-READINGS_KEPT),
        );
    }
    card.hidden = !gpus.length;
    const toggle = () => {
      all = !all;
      update(job);
    };
    patch(
      card,
      heading(
        "GPU use",
        gpus.length > MOST_GPUS && button(all ? "Show fewer" : `Show all ${gpus.length}`, toggle),
      ),
      h(
        "ul.use",
        gpus
          .slice(0, all ? undefined : MOST_GPUS)
          .map((each) => row(each, uses.get(each.gpu.uuid))),
      ),
    );
  }
  return { card, update };
}

export function checkpoints(job_id) {
  // With the minute, so that each one's age stays true.
  const version = (job) => [job.state, job.checkpoint?.name, Math.floor(Date.now() / 60000)];
  return fetched("Checkpoints", version, async () => {
    const {
      checkpoints: kept,
      last,
      best,
    } = await call("ListCheckpoints", { job_id, page_size: 1000 });
    const shown = kept.filter(({ name }, index) => index < ROWS || name === best);
    const row = ({ name, size_bytes, create_time, metrics }) =>
      h(
        "li",
        { key: name },
        h(
          ".line",
          h("span.mono.clip", name),
          name === last && h("span.tag", "last"),
          name === best && h("span.tag.good", "best"),
          h("span.muted.push.nowrap", `${bytes(size_bytes)} · ${ago(create_time)}`),
        ),
        h(
          "span.muted.small.clip",
          Object.entries(metrics)
            .map(([key, value]) => `${key} ${number(value)}`)
            .join(" · "),
        ),
      );
    return (
      kept.length > 0 && [
        heading("Checkpoints", h("span.count", count(kept.length))),
        h("ul.use", shown.map(row)),
        rest(kept.length, shown.length, `yarn-gpu checkpoints ${job_id}`),
      ]
    );
  });
}

export function outputs(job_id) {
  async function save(path, target) {
    try {
      const href = URL.createObjectURL(
        await download("DownloadOutputs", { job_id, paths: [path] }),
      );
      h("a", { href, download: path.split("/").at(-1) }).click();
      setTimeout(() => URL.revokeObjectURL(href), 60000);
    } catch (error) {
      target.closest("ul").after(problem(`${path} was not downloaded. ${error.message}`));
    }
  }
  const version = (job) => [job.state, job.attempts.at(-1)?.end_time, job.kept_files];
  return fetched("Outputs", version, async () => {
    const { files, next_page_token, warnings } = await call("ListOutputs", {
      job_id,
      page_size: 50,
    });
    const small = (file) => file.size_bytes <= MOST_DOWNLOAD_BYTES;
    const row = (file) =>
      h(
        "li",
        { key: file.path },
        small(file)
          ? button(file.path, ({ target }) => save(file.path, target), {
              class: "link mono clip",
              title: `Download ${file.path}`,
            })
          : h("span.mono.clip", file.path),
        h("span.muted.push.nowrap", bytes(file.size_bytes)),
      );
    return (
      files.length + warnings.length > 0 && [
        heading("Outputs"),
        warnings.map((text) => h("p.notice", text)),
        h("ul.rows", files.map(row)),
        rest(
          files.length + Boolean(next_page_token),
          files.filter(small).length,
          `yarn-gpu outputs ${job_id}`,
        ),
      ]
    );
  });
}

export function sweep({ id, sweep_id }) {
  if (!sweep_id) return { card: cardFor("Sweep"), update() {} };
  return fetched(
    "Sweep",
    (job) => [job.state, Math.floor(Date.now() / 5000)],
    async () => {
      const { jobs, best, best_job_id, message } = (await call("GetSweep", { sweep_id })).sweep;
      const shown = jobs.filter((job, index) => index < ROWS || job.id === id);
      const row = (job) => {
        const metrics = job.progress?.metrics ?? {};
        return h(
          "li",
          { key: job.id, "aria-current": job.id === id && "true" },
          h(
            ".line",
            jobLink(job.id),
            pill(job.state),
            job.id === best_job_id && h("span.tag.good", "best"),
            best &&
              Object.hasOwn(metrics, best.metric) &&
              h("b.push", number(metrics[best.metric])),
          ),
          h(
            "span.muted.small.clip",
            Object.entries(job.params)
              .map((pair) => pair.join("="))
              .join(" "),
          ),
        );
      };
      return [
        heading("Sweep", h("a.mono", { href: sweepUrl(sweep_id) }, sweep_id)),
        h(
          "p.muted.small",
          message,
          best && ` Ranked by ${best.direction === "MAX" ? "highest" : "lowest"} ${best.metric}.`,
        ),
        h("ul.use", shown.map(row)),
        rest(jobs.length, shown.length, `yarn-gpu status ${sweep_id}`),
      ];
    },
  );
}

export function details() {
  const card = h("section.card", { "aria-label": "Details" });
  function build({ spec, owner, folder, worker_resources: size, allocations }) {
    const command = Array.isArray(spec.command) ? JSON.stringify(spec.command) : spec.command;
    const params = Object.entries(spec.params ?? {}).map((pair) =>
      h("span.mono.block", pair.join(" = ")),
    );
    return h(
      "div",
      heading("Details"),
      command ? h("pre.command", command) : empty("No command."),
      facts(
        ["Owner", owner],
        ["Queue", `${spec.queue}${spec.priority ? `, priority ${spec.priority}` : ""}`],
        [
          "Each worker",
          size &&
            `${counted(size.gpus, "GPU")}, ${counted(size.cpus, "CPU")}, ${mib(size.memory_mib)}`,
        ],
        ["Params", params.length > 0 && params],
        ["Application", allocations.at(-1)?.application_id],
        ["Folder", folder],
      ),
      h("details", h("summary", "The whole spec"), h("pre.command", JSON.stringify(spec, null, 2))),
    );
  }
  const update = (job) =>
    patch(
      card,
      memo("details", [job.spec, job.allocations.at(-1)], () => build(job)),
    );
  return { card, update };
}
