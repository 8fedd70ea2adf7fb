// A job's present settings.

import { h, memo, patch } from "../common/dom.js";
import { counted, mib } from "../common/format.js";
import { facts, heading, note } from "../common/parts.js";

const commandLine = (command) => (Array.isArray(command) ? JSON.stringify(command) : command);
const size = ({ gpus, cpus, memory_mib: memory }) =>
  `${counted(gpus, "GPU")}, ${counted(cpus, "CPU")}, ${mib(memory)}`;

function groupFact({ role, workers, resources, helper }, spec) {
  if (!role) return ["Each worker", size(resources)];
  const own = commandLine(spec.roles[role].command);
  return [
    role,
    [
      `${counted(workers, helper ? "helper" : "worker")}, each with ${size(resources)}`,
      own && h("span.mono.block", own),
    ],
  ];
}

export function details() {
  const card = h("section.card", { "aria-label": "Details" });
  function build({ spec, owner, folder, groups, allocations, changes }) {
    const command = commandLine(spec.command);
    const params = Object.entries(spec.params ?? {}).map((pair) =>
      h("span.mono.block", pair.join(" = ")),
    );
    return h(
      "div",
      heading(
        "Details",
        changes.length > 0 && note("As they are now. Each attempt shows its own."),
      ),
      command && h("pre.command", command),
      facts(
        ["Owner", owner],
        ["Queue", `${spec.queue}${spec.priority ? `, priority ${spec.priority}` : ""}`],
        ...groups.map((group) => groupFact(group, spec)),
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
