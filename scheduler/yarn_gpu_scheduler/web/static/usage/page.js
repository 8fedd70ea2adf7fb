// Who uses what: each queue against its guarantee, and each user against their share.

import { call, pages, poll } from "../common/api.js";
import { h, patch } from "../common/dom.js";
import { count, counted, duration, percent, sum } from "../common/format.js";
import {
  cardFor,
  empty,
  gpusHeld,
  heading,
  meter,
  note,
  reportIn,
  table,
} from "../common/parts.js";

const DAYS = 30;
const USERS_NAMED = 6;
const HOURS = new Intl.NumberFormat("en", { maximumFractionDigits: 1 });

const jobsLink = (filter, text) => h("a", { href: `/queue?${new URLSearchParams(filter)}` }, text);
const hours = (rows = []) => HOURS.format(sum(rows.map((row) => row.gpu_hours)));
const waits = ({ use }) =>
  use.waiting_jobs
    ? `${counted(use.waiting_jobs, "job")} · ${counted(use.waiting_gpus, "GPU")}`
    : "0";

export function show(main, me) {
  document.title = "Queues and users · yarn-gpu";
  const [notices, queues, users] = [h("div"), cardFor("Queues"), cardFor("Users")];
  const whose =
    !me.is_operator &&
    h("span.muted", "Queues count everyone's jobs. Only operators see other users.");
  main.append(
    h("header.title", h("h1", "Queues and users"), whose),
    notices,
    h(".stack", queues, users),
  );
  let [usage, usageMs] = [[], 0];

  /** The sums of a month change slowly, and cost the most. */
  async function loadUsage() {
    if (Date.now() - usageMs < 60000) return;
    const end = Date.now();
    const [start_time, end_time] = [end - DAYS * 86400000, end].map((ms) =>
      new Date(ms).toISOString(),
    );
    usage = (await pages("ListUsage", { start_time, end_time, page_size: 1000 })).flatMap(
      (page) => page.usage,
    );
    usageMs = end;
  }

  async function refresh() {
    const [listed, { holders }] = await Promise.all([
      pages("ListQueues", { page_size: 1000 }),
      call("ListHolders"),
      loadUsage(),
    ]);
    patch(queues, queueTable(listed[0].queues, holders, usage, me));
    patch(users, userTable(listed, holders, usage, me));
  }
  return poll(5000, refresh, reportIn(notices)).first;
}

/** Says how many GPUs the holders have under each value of `key`, most first. */
function split(holders = [], key, filter) {
  const parts = [...Map.groupBy(holders, (holder) => holder[key])]
    .map(([name, own]) => [name, sum(own.map(gpusHeld))])
    .sort((a, b) => b[1] - a[1]);
  const named = parts
    .slice(0, USERS_NAMED)
    .map(([name, gpus], index) => [
      index > 0 && ", ",
      jobsLink({ ...filter, [key]: name, state: "RUNNING" }, name),
      `\u00a0${count(gpus)}`,
    ]);
  return [named, parts.length > USERS_NAMED && ` and ${parts.length - USERS_NAMED} more`];
}

function standing({ guaranteed_gpus: guarantee, max_gpus: cap, use }, anyGuarantee) {
  const over = use.allocated_gpus - guarantee;
  return [
    anyGuarantee &&
      over > 0 &&
      h(
        "span.tag.stopping",
        guarantee ? `${count(over)} over its guarantee` : `Borrows ${count(over)}`,
      ),
    over < 0 &&
      use.waiting_gpus > 0 &&
      h("span.tag.running", `${count(-over)} under its guarantee`),
    cap != null && use.allocated_gpus >= cap && [" ", h("span.tag", "At its cap")],
  ];
}

function queueTable(queues, holders, usage, me) {
  const [held, used] = [holders, usage].map((rows) => Map.groupBy(rows, (row) => row.queue));
  const scale = Math.max(
    1,
    ...queues.flatMap((each) => [each.guaranteed_gpus, each.use.allocated_gpus]),
  );
  const anyGuarantee = queues.some((queue) => queue.guaranteed_gpus);
  const bar = (queue) => [
    h(
      "span.line",
      h("b.nowrap", counted(queue.use.allocated_gpus, "GPU")),
      h("span", standing(queue, anyGuarantee)),
    ),
    h(
      ".guarantee",
      { class: anyGuarantee && queue.use.allocated_gpus > queue.guaranteed_gpus && "over" },
      meter(queue.use.allocated_gpus / scale, `GPUs held in ${queue.name}`),
      queue.guaranteed_gpus > 0 &&
        h("b", { style: `left: ${percent(queue.guaranteed_gpus / scale)}` }),
    ),
  ];
  const limit = (value) => (value == null ? "–" : count(value));
  const columns = [
    [
      "Queue",
      ({ name, removed }) => [jobsLink({ queue: name }, h("b", name)), removed && note(" removed")],
      "value bare",
    ],
    ["GPUs held", bar, "wide bare"],
    ["Guarantee", (queue) => limit(queue.guaranteed_gpus || null), "number"],
    ["Cap", (queue) => limit(queue.max_gpus), "number"],
    ["Cap for a user", (queue) => limit(queue.max_gpus_per_user), "number"],
    ["Running", ({ use }) => count(use.running_jobs), "number"],
    ["Waiting", waits, "number"],
    me.is_operator && [`GPU-hours in ${DAYS} days`, ({ name }) => hours(used.get(name)), "number"],
    [
      me.is_operator ? "Held by" : "Held by you",
      ({ name }) => split(held.get(name), "owner", { queue: name }),
      "name",
    ],
  ];
  return [
    heading("Queues"),
    table(columns, queues, (queue) => queue.name),
    anyGuarantee &&
      h(
        "p.note",
        "The mark on a bar is the queue's guarantee. GPUs above it are borrowed from other queues.",
      ),
  ];
}

function userTable(listed, holders, usage, me) {
  const { policy, half_life } = listed[0];
  const [held, used] = [
    Map.groupBy(holders, (row) => row.owner),
    Map.groupBy(usage, (row) => row.user),
  ];
  const users = listed.flatMap((page) => page.users);
  users.sort(
    (a, b) => b.use.allocated_gpus - a.use.allocated_gpus || b.recent_share - a.recent_share,
  );
  const scale = Math.max(0.01, ...users.flatMap((each) => [each.share, each.recent_share]));
  const bar = ({ user, share, recent_share: recent }) => {
    const over = Math.round(100 * recent) > Math.round(100 * share);
    return [
      h(
        "span.line",
        h("span.nowrap", h("b", percent(recent)), note(" of recent use")),
        over && h("span.tag.stopping", "Over their share"),
      ),
      h(
        ".guarantee",
        { class: over && "over" },
        meter(recent / scale, `Recent use of ${user}`),
        h("b", { style: `left: ${percent(share / scale)}` }),
      ),
    ];
  };
  const columns = [
    ["User", ({ user }) => jobsLink({ owner: user }, h("b", user)), "value bare"],
    ["Recent use", bar, "wide bare"],
    ["Share", ({ share }) => percent(share), "number"],
    ["GPUs held", ({ use }) => h("b", count(use.allocated_gpus)), "number"],
    ["Running", ({ use }) => count(use.running_jobs), "number"],
    ["Waiting", waits, "number"],
    [`GPU-hours in ${DAYS} days`, ({ user }) => hours(used.get(user)), "number"],
    ["Held in", ({ user }) => split(held.get(user), "queue", { owner: user }), "name"],
  ];
  const order =
    policy === "fair-share"
      ? "The user with the least recent use for their share goes first."
      : `Under the policy ${policy}, shares do not change the order of jobs.`;
  return [
    heading(me.is_operator ? "Users" : "You"),
    users.length ? table(columns, users, ({ user }) => user) : empty("No job has run recently."),
    h(
      "p.note",
      `The mark on a bar is the user's share. Recent use counts half after each ${duration(half_life)}. ${order}`,
    ),
  ];
}
