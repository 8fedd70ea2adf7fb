// A job's outputs: the latest of each path, or what one attempt or one role left.

import { h, patch } from "../common/dom.js";
import { cardFor, choice, heading, rolesOf } from "../common/parts.js";
import { files } from "./files.js";

export function outputs(job_id) {
  const [card, controls] = [cardFor("Outputs", { hidden: true }), h("span.line.push")];
  const chosen = { attempt: "", role: "" };
  // Once shown, the card stays, so that another attempt can still be chosen.
  const browser = files((any) => (card.hidden &&= !any));
  card.append(heading("Outputs", controls), browser.element);

  function update(job) {
    const each = job.attempts.map(({ number }) => [`${number}`, `Of attempt ${number}`]);
    const roles = rolesOf(job).map((role) => [role, `Of ${role}`]);
    const { attempt, role } = chosen;
    const choose = (key) => (value) => {
      chosen[key] = value;
      update(job);
    };
    patch(
      controls,
      roles.length > 1 &&
        choice("Outputs of roles", [["", "All roles"], ...roles], role, choose("role")),
      each.length > 1 &&
        choice("Outputs of attempts", [["", "Latest"], ...each], attempt, choose("attempt")),
    );
    if (each.length > 1) card.hidden = false;
    const version = [job.state, job.attempts.at(-1)?.end_time, job.kept_files];
    return browser.show({ job_id, role, attempt: Number(attempt) || undefined }, version);
  }
  return { card, update };
}
