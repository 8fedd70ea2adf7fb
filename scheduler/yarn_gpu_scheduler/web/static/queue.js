// The queue with reasons and estimates, and the jobs before and after it.

import { Refusal, call, poll } from "./api.js";
import { h, patch } from "./dom.js";
import { ago, count, duration, startEstimate, words } from "./format.js";
import {
  button,
  empty,
  gpusOf,
  heading,
  jobLink,
  meter,
  pill,
  problem,
  runTime,
  sweepUrl,
  table,
} from "./parts.js";

const WAITING_ROWS = 25;
const OTHER_ROWS = 10;
const ESTIMATE_KEPT_MS = 20000;

export function show(main, me) {
  document.title = "Queue · yarn-gpu";
  const whose = me.is_operator ? "Everyone's jobs" : "Your jobs. Positions count everyone's.";
  main.append(h("header.title", h("h1", "Queue"), h("span.muted", whose)));
  const stack = main.appendChild(h(".stack"));
  const common = [
    ["Job", (job) => jobLink(job.id), "nowrap"],
    ["Name", name, "name"],
    me.is_operator && ["Owner", (job) => job.owner, "nowrap"],
    ["GPUs", (job) => count(gpusOf(job)), "number"],
  ];
  const state = ["State", (job) => pill(job.state)];
  const ran = ["Ran for", (job) => duration(runTime(job)), "number"];
  const parts = [
    waiting(stack, common),
    listed(stack, "Running", ["STARTING", "RUNNING", "STOPPING"], "No job is running.", [
      ...common,
      state,
      ["Progress", (job) => (job.state === "RUNNING" ? progress(job) : job.message), "wide"],
      ran,
    ]),
    listed(stack, "Suspended", ["SUSPENDED"], "", [...common, ["Progress", progress, "wide"], ran]),
    listed(stack, "Recent", ["SUCCEEDED", "FAILED", "CANCELLED"], "No job has ended yet.", [
      ...common,
      state,
      ["How it ended", (job) => h("span.clamp", { title: job.message }, job.message), "wide"],
      ran,
      ["Ended", (job) => job.end_time && ago(job.end_time), "number"],
    ]),
  ];
  return Promise.all(parts);
}

function name(job) {
  const sweep = job.sweep_id && h("a.small.clip", { href: sweepUrl(job.sweep_id) }, job.sweep_id);
  return [h("span.clip", { title: job.spec.name }, job.spec.name), sweep];
}

function progress({ progress: made }) {
  if (!made) return "";
  if (!made.total_steps) return `Step ${count(made.step)}`;
  const text = h("span.muted.nowrap", `${count(made.step)} of ${count(made.total_steps)}`);
  return h(".line.progress", meter(made.step / made.total_steps, "Progress"), text);
}

function pager(title, previous, next, text) {
  if (!previous && !next) return null;
  // Not `disabled`, which would drop the keyboard's focus on the last page.
  const turn = (label, go) =>
    button(label, go || null, {
      "aria-disabled": String(!go),
      "aria-label": `${label} page of ${title}`,
    });
  return h(
    "span.line.push",
    h("span.muted.small", text),
    turn("Previous", previous),
    turn("Next", next),
  );
}

function section(parent, title) {
  return parent.appendChild(h("section.card", { "aria-label": title }));
}

function waiting(parent, common) {
  const card = section(parent, "Waiting");
  const estimates = new Map();
  let offset = 0;
  let page = { rows: [], total: 0 };

  function starts(job) {
    const { why } = estimates.get(job.id) ?? {};
    if (!why) return h("span.muted", "…");
    const [estimate, basis] = startEstimate(why);
    const headline = why.start_time ? estimate : h("span.muted", estimate);
    return [headline, h("span.muted.small.block", basis)];
  }

  function draw() {
    const turn = (by) => () => {
      offset += by * WAITING_ROWS;
      polling.now();
    };
    const last = offset + page.rows.length;
    const jobs = page.rows.map(({ job, position }) => ({ ...job, position }));
    const columns = [
      ["#", (job) => (job.position ? count(job.position) : "–"), "number"],
      ...common,
      [
        "Queue",
        (job) => [
          job.spec.queue,
          job.spec.priority ? h("span.muted.small.block", `Priority ${job.spec.priority}`) : "",
        ],
        "nowrap",
      ],
      [
        "Why it waits",
        (job) => [h("b", words(job.reason)), h("span.muted.block", job.message)],
        "wide",
      ],
      ["Starts", starts, "estimate"],
      ["Submitted", (job) => ago(job.submit_time), "number"],
    ];
    patch(
      card,
      heading(
        "Waiting",
        h("span.count", count(page.total)),
        pager(
          "waiting jobs",
          offset > 0 && turn(-1),
          last < page.total && turn(1),
          `${count(offset + 1)}–${count(last)}`,
        ),
      ),
      jobs.length ? table(columns, jobs, (job) => job.id) : empty("No job is waiting."),
    );
  }

  async function refresh() {
    page = await call("ListQueue", { offset, page_size: WAITING_ROWS });
    if (offset && offset >= page.total) {
      offset = Math.max(0, Math.ceil(page.total / WAITING_ROWS) - 1) * WAITING_ROWS;
      return refresh();
    }
    for (const id of estimates.keys()) {
      if (!page.rows.some(({ job }) => job.id === id)) estimates.delete(id);
    }
    draw();
  }

  /** An estimate plays the queue forward, so only the rows in sight get one. */
  async function estimate() {
    for (const row of card.querySelectorAll("tbody tr")) {
      const { top, bottom } = row.getBoundingClientRect();
      const known = estimates.get(row.key);
      const { job, position } = page.rows.find((each) => each.job.id === row.key) ?? {};
      const basis = `${position} ${job?.reason}`;
      const fresh = known?.basis === basis && Date.now() - known.at < ESTIMATE_KEPT_MS;
      if (!job || fresh || bottom < 0 || top > innerHeight) continue;
      const why = await call("ExplainJob", { job_id: job.id }).catch((error) => {
        if (!(error instanceof Refusal)) throw error;
        return { no_estimate: error.message };
      });
      estimates.set(job.id, { why, basis, at: Date.now() });
      draw();
    }
  }

  const polling = poll(2000, refresh, (error) => patch(card, problem(error.message)));
  return polling.first.then(() => void poll(500, estimate));
}

/** Newest first. With no `none`, the section hides while it is empty. */
function listed(parent, title, states, none, columns) {
  const card = section(parent, title);
  const tokens = [""];
  async function refresh() {
    const page = await call("ListJobs", {
      states: states.map((state) => `JOB_STATE_${state}`),
      page_size: OTHER_ROWS,
      page_token: tokens.at(-1),
    });
    const previous =
      tokens.length > 1 && (() => tokens.length > 1 && tokens.pop() && polling.now());
    const token = page.next_page_token;
    const next = token && (() => !tokens.includes(token) && tokens.push(token) && polling.now());
    card.hidden = !(none || page.jobs.length || previous);
    patch(
      card,
      heading(title, pager(`${title.toLowerCase()} jobs`, previous, next, `Page ${tokens.length}`)),
      page.jobs.length
        ? table(columns, page.jobs, (job) => job.id)
        : empty(previous ? "No more." : none),
    );
  }
  card.hidden = true;
  const polling = poll(2000, refresh, (error) => patch(card, problem(error.message)));
  return polling.first;
}
