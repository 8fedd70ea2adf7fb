// How busy a running job's GPUs are.

import { h, patch } from "../common/dom.js";
import { counted, duration, mib } from "../common/format.js";
import { button, cardFor, heading, meter, roleLabel } from "../common/parts.js";

const MAX_GPUS = 16;
const READINGS_KEPT = 120;

export function gpuUse() {
  const card = cardFor("GPU use", { hidden: true });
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
    const gpus = workers.flatMap((worker) => {
      const [own, role] = [worker.gpus, roleLabel(worker)];
      const node = role ? `${worker.node} · ${role}` : worker.node;
      // Simulated ones have nothing to tell them apart.
      if (own[0]?.simulated)
        return { gpu: own[0], label: `${node} · ${counted(own.length, "GPU")}` };
      const place = workers.length > 1 && !role ? `${node} · worker ${worker.index},` : `${node} ·`;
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
        gpus.length > MAX_GPUS && button(all ? "Show fewer" : `Show all ${gpus.length}`, toggle),
      ),
      h(
        "ul.use",
        gpus
          .slice(0, all ? undefined : MAX_GPUS)
          .map((each) => row(each, uses.get(each.gpu.uuid))),
      ),
    );
  }
  return { card, update };
}
