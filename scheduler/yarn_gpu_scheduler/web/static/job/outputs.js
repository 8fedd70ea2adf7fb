// A job's outputs: the latest of each path, or what one attempt left.

import { h, patch } from "../common/dom.js";
import { cardFor, choice, heading } from "../common/parts.js";
import { files } from "./files.js";

export function outputs(job_id) {
  const [card, controls] = [cardFor("Outputs", { hidden: true }), h("span.line.push")];
  let attempt = "";
  // Once shown, the card stays, so that another attempt can still be chosen.
  const browser = files((any) => (card.hidden &&= !any));
  card.append(heading("Outputs", controls), browser.element);

  function update(job) {
    const each = job.attempts.map(({ number }) => [`${number}`, `Of attempt ${number}`]);
    const choose = (value) => {
      attempt = value;
      update(job);
    };
    patch(
      controls,
      each.length > 1 && choice("Outputs of attempts", [["", "Latest"], ...each], attempt, choose),
    );
    if (each.length > 1) card.hidden = false;
    const version = [job.state, job.attempts.at(-1)?.end_time, job.kept_files];
    return browser.show({ job_id, attempt: Number(attempt) || undefined }, version);
  }
  return { card, update };
}
