// Pieces that several pages show.

import { h } from "./dom.js";
import { sum, words } from "./format.js";

const COLOURS = 8;

export const hasEnded = (job) => ["SUCCEEDED", "FAILED", "CANCELLED"].includes(job.state);
export const gpusOf = (job) => job.workers * (job.worker_resources?.gpus ?? 0);
export const runTime = (job) => sum(job.attempts.map((each) => each.run_time));
/** The class that gives a job its colour, the same on every page. */
export const colourOf = (id) => `colour-${(parseInt(id) || 0) % COLOURS}`;
export const jobUrl = (id) => `/jobs/${encodeURIComponent(id)}`;
export const sweepUrl = (id) => `/sweeps/${encodeURIComponent(id)}`;
export const jobLink = (id) => h("a.mono", { href: jobUrl(id) }, id);
export const pill = (state) => h("span.pill", { class: state?.toLowerCase() }, words(state));
export const empty = (...text) => h("p.empty", ...text);
export const problem = (text) => h("p.notice.bad", { role: "alert" }, text);
export const button = (label, onclick, more) =>
  h("button", { type: "button", onclick, ...more }, label);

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

/** A column is its title, what fills its cell, and optionally a class. */
export function table(columns, rows, keyOf) {
  const shown = columns.filter(Boolean);
  const cells = (row) => shown.map(([, fill, kind]) => h("td", { class: kind }, fill(row)));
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
