// Pieces that several pages show.

import { h, patch } from "./dom.js";
import { sum, words } from "./format.js";

export const COLOURS = 8;

export const ENDS = ["SUCCEEDED", "FAILED", "CANCELLED"];
export const hasEnded = (job) => ENDS.includes(job.state);
export const gpusOf = (job) => sum(job.groups.map((each) => each.workers * each.resources.gpus));
/** The GPUs of each of a holder's workers. */
export const workerGpus = (holder) =>
  holder.nodes.map((_, worker) => holder.worker_gpus[worker] ?? holder.gpus_per_worker);
export const gpusHeld = (holder) => sum(workerGpus(holder));
/** Such as "ps 0" for a worker or a line of its log, or "" in a job without roles. */
export const roleLabel = ({ role, role_index: index }) => (role ? `${role} ${index}` : "");
/** Every role that the job has now, or had in an earlier attempt. */
export function rolesOf(job) {
  const all = [...job.groups, ...job.attempts.flatMap((attempt) => attempt.workers)];
  return [...new Set(all.map(({ role }) => role))].filter(Boolean);
}
/** A sweep's job's params, such as "lr=0.1 layers=4". */
export const paramsOf = (job) =>
  Object.entries(job.params)
    .map((pair) => pair.join("="))
    .join(" ");
export const runTime = (job) => sum(job.attempts.map((each) => each.run_time));
/** Any number of colours, no two the same. The first are the theme's. */
export const colour = (index) =>
  index < COLOURS ? `var(--colour-${index})` : `oklch(0.62 0.11 ${(index * 137.508) % 360})`;
export const swatch = (index) => h("i.swatch", { style: `--colour: ${colour(index)}` });
export const compareUrl = (ids) => `/compare?jobs=${ids.map(encodeURIComponent)}`;
export const jobUrl = (id) => `/jobs/${encodeURIComponent(id)}`;
export const sweepUrl = (id) => `/sweeps/${encodeURIComponent(id)}`;
export const jobLink = (id) => h("a.mono", { href: jobUrl(id) }, id);
export const pill = (state) => h("span.pill", { class: state?.toLowerCase() }, words(state));
export const empty = (...text) => h("p.empty", ...text);
export const problem = (text) => h("p.notice.bad", { role: "alert" }, text);
export const button = (label, onclick, more) =>
  h("button", { type: "button", onclick, ...more }, label);

export const note = (...text) => h("span.muted.small", ...text);
export const cardFor = (title, more) => h("section.card", { "aria-label": title, ...more });
/** For `poll`: shows each refusal in `element`, until the next success. */
export const reportIn = (element) => (error) => patch(element, error && problem(error.message));

/** `options` are pairs of a value and its text. */
export function choice(label, options, chosen, choose) {
  return h(
    "select",
    { "aria-label": label, key: label, onchange: ({ target }) => choose(target.value) },
    options.map(([value, text]) => h("option", { value, selected: value === chosen }, text)),
  );
}

/** Turns the pages of a list. `total` may be unknown, and `more` then says if the list goes on. */
export function pager(what, { offset, size, shown, total, more = offset + shown < total }, go) {
  if (!offset && !more) return null;
  // Not `disabled`, which would drop the keyboard's focus on the last page.
  const turn = (label, can, to) =>
    button(label, can ? () => go(to) : null, {
      "aria-disabled": String(!can),
      "aria-label": `${label} page of ${what}`,
    });
  return h(
    "span.line.push",
    { key: "pager" },
    shown > 0 && note(`${offset + 1}–${offset + shown}`, total != null && ` of ${total}`),
    turn("Previous", offset > 0, Math.max(0, offset - size)),
    turn("Next", more, offset + size),
  );
}

export function heading(title, ...more) {
  return h("header", h("h2", title), ...more);
}

export function stat(label, value, ...more) {
  return h(".stat", h("span.label", label), h("strong", value), ...more);
}

export function meter(share, label) {
  const percent = Math.round(100 * Math.min(1, share));
  const attributes = { role: "meter", "aria-label": label, "aria-valuenow": percent };
  return h(".meter", attributes, h("i", { style: `width: ${percent}%` }));
}

/** Rows of a term and its value. Those with no value are left out. */
export function facts(...rows) {
  return h(
    "dl.facts",
    rows.map(([term, value]) => value && [h("dt", term), h("dd", value)]),
  );
}

/** A column is its title, what fills its cell, and optionally a class.
 * On a narrow screen each row is a block, whose cells show their titles unless they are "bare". */
export function table(columns, rows, keyOf) {
  const shown = columns.filter(Boolean);
  const cells = (row) =>
    shown.map(([title, fill, kind]) => h("td", { class: kind, "data-title": title }, fill(row)));
  return h(
    ".scroller",
    h(
      "table",
      h(
        "thead",
        h(
          "tr",
          shown.map(([title, , kind]) => h("th", { class: kind }, title)),
        ),
      ),
      h(
        "tbody",
        rows.map((row) => h("tr", { key: keyOf(row) }, cells(row))),
      ),
    ),
  );
}
