// A job's present settings.

import { h, memo, patch } from "../common/dom.js";
import { counted, mib } from "../common/format.js";
import { empty, facts, heading, note } from "../common/parts.js";

export function details() {
  const card = h("section.card", { "aria-label": "Details" });
  function build({ spec, owner, folder, worker_resources: size, allocations, changes }) {
    const command = Array.isArray(spec.command) ? JSON.stringify(spec.command) : spec.command;
    const params = Object.entries(spec.params ?? {}).map((pair) =>
      h("span.mono.block", pair.join(" = ")),
    );
    return h(
      "div",
      heading(
        "Details",
        changes.length > 0 && note("As they are now. Each attempt shows its own."),
      ),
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
