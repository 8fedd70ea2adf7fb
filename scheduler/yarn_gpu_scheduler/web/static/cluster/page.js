// The cluster: a map of nodes and GPUs, with who holds each and how busy it is.

import { call, pages, poll } from "../common/api.js";
import { h, memo, patch } from "../common/dom.js";
import { count, counted, mib, sum, words } from "../common/format.js";
import {
  button,
  empty,
  facts,
  gpusHeld,
  heading,
  jobLink,
  meter,
  note,
  pill,
  reportIn,
  stat,
  swatch,
} from "../common/parts.js";
import { CLOSED, UNHELD, assignColours, stripes, tile, withTiles } from "./tiles.js";

// With more nodes than this, each is drawn small.
const MAX_CARDS = 48;
const MAX_TILES = 64;
const JOBS_LISTED = 12;
const byName = new Intl.Collator("en", { numeric: true }).compare;

export function show(main, me) {
  document.title = "Cluster · yarn-gpu";
  const stats = h("section.stats", { "aria-label": "Totals" });
  const map = h(".map", { role: "group", "aria-label": "Nodes. The arrow keys move among them." });
  const detail = h("section.card.detail", { "aria-label": "Selected node" });
  const jobs = h("section.card", { "aria-label": "Jobs on the cluster" });
  const [badge, notices, legend] = [h("span"), h("div"), h("ul.legend")];
  const filter = h("input", {
    type: "search",
    placeholder: "Node, job or owner",
    "aria-label": "Filter the nodes",
    oninput: draw,
  });
  main.append(
    h("header.title", h("h1", "Cluster"), badge),
    notices,
    stats,
    h(
      ".columns",
      h("section.card", heading("Nodes", filter), map, legend),
      h("aside.stack.sticky", detail, jobs),
    ),
  );
  let nodes = [];
  let holders = [];
  let selected;

  function draw() {
    const wanted = filter.value.trim().toLowerCase();
    const shown = nodes.filter((node) => !wanted || searchable(node).includes(wanted));
    const current = shown.find((node) => node.name === selected) ?? shown[0];
    const dense = shown.length > MAX_CARDS;
    map.classList.toggle("dense", dense);
    const drawn = shown.map((node) => {
      const data = [node.state, node.gpu_model, node.tiles, dense, node === current];
      return memo(node.name, data, () => nodeButton(node, dense, node === current));
    });
    const none = wanted ? "No node matches." : "The scheduler knows of no running node.";
    patch(map, drawn.length ? drawn : empty(none));
    patch(legend, legendOf(nodes, me, dense));
    detail.hidden = !current;
    patch(detail, current && nodeDetail(current, () => detail.classList.remove("raised")));
  }

  map.onclick = ({ target }) => {
    // Safari does not focus a button that is clicked.
    target.closest(".node")?.focus();
    // On a narrow screen the details lie below the whole map, so they are raised over it.
    detail.classList.toggle("raised", Boolean(target.closest(".node")));
  };
  map.addEventListener("focusin", ({ target }) => {
    selected = target.key;
    draw();
  });
  map.onkeydown = moveFocus;

  async function refresh() {
    const [listed, held] = await Promise.all([
      pages("ListNodes", { page_size: 250 }),
      call("ListHolders"),
    ]);
    assignColours(held.holders, holders);
    holders = held.holders;
    nodes = withTiles(
      listed.flatMap((page) => page.nodes),
      holders,
    ).sort((a, b) => byName(a.name, b.name));
    const simulated = nodes.some((node) => node.simulated && node.total?.gpus);
    patch(badge, simulated && h("span.tag", "Simulated GPUs"));
    patch(stats, totals(nodes, me));
    patch(jobs, jobList(holders, me));
    draw();
  }
  return poll(2000, refresh, reportIn(notices)).first;
}

function searchable(node) {
  const held = [...node.holders].flatMap((holder) => [holder.name, holder.owner]);
  const own = [node.name, node.state, node.gpu_model, node.rack, node.label];
  return [...own, ...node.job_ids, ...held].join("\n").toLowerCase();
}

const modelOf = (node) =>
  (node.simulated ? `Simulated ${node.gpu_model || "GPU"}` : node.gpu_model).replace(
    "Simulated Simulated",
    "Simulated",
  );

function nodeButton(node, dense, current) {
  const free = node.tiles.filter(({ kind }) => kind === "free").length;
  const summary = `${node.name}: ${words(node.state)}, ${free} of ${counted(node.tiles.length, "GPU")} free`;
  const attributes = {
    type: "button",
    class: node.state?.toLowerCase(),
    tabindex: current ? 0 : -1,
    "aria-pressed": String(current),
    "aria-label": summary,
    title: dense && summary,
  };
  if (dense) return h("button.node", { ...attributes, style: `--gpus: ${stripes(node.tiles)}` });
  const tiles = h(
    "span.gpus",
    node.tiles.slice(0, MAX_TILES).map((each) => tile(each, true)),
  );
  const held = new Map(node.tiles.filter(({ id }) => id).map((each) => [each.id, each]));
  return h(
    "button.node",
    attributes,
    h("span.line", h("b.clip", node.name), node.state !== "READY" && pill(node.state)),
    h(
      "span.muted.small.clip",
      node.tiles.length ? `${modelOf(node) || "GPUs"} · ${free} free` : "No GPUs",
    ),
    tiles,
    h(
      "span.chips",
      [...held.values()].map(({ id, name, colour }) =>
        h("span.chip.clip", swatch(colour), name || id),
      ),
    ),
  );
}

function moveFocus(event) {
  const all = [...event.currentTarget.children];
  const perRow = getComputedStyle(event.currentTarget).gridTemplateColumns.split(" ").length;
  const at = all.indexOf(event.target);
  const moves = {
    ArrowLeft: at - 1,
    ArrowRight: at + 1,
    ArrowUp: at - perRow,
    ArrowDown: at + perRow,
  };
  const to = { ...moves, Home: 0, End: all.length - 1 }[event.key];
  if (to === undefined || event.altKey || event.metaKey) return;
  event.preventDefault();
  all[to]?.focus();
}

function nodeDetail(node, close) {
  const ofTotal = (key, show) =>
    node.total && `${show(node.free[key])} of ${show(node.total[key])} free`;
  const others = node.job_ids.filter((id) => ![...node.holders].some((holder) => holder.id === id));
  const gpuRow = (each) =>
    h(
      "li",
      tile(each),
      each.id ? [jobLink(each.id), h("span.clip", each.name)] : h("span.muted", UNHELD[each.kind]),
      each.id && h("span.muted.push.nowrap", reading(each, node)),
    );
  return [
    heading(node.name, pill(node.state), button("Close", close, { class: "close" })),
    node.message && h("p.notice", node.message),
    facts(
      [
        "GPUs",
        node.tiles.length > 0 && `${node.tiles.length} × ${modelOf(node) || "unknown model"}`,
      ],
      ["Free GPUs", node.tiles.length > 0 && !CLOSED.includes(node.state) && count(node.free.gpus)],
      ["GPU memory", node.gpu_memory_mib > 0 && `${mib(node.gpu_memory_mib)} each`],
      ["CPUs", ofTotal("cpus", count)],
      ["Memory", ofTotal("memory_mib", mib)],
      ["Rack", node.rack],
      ["Label", node.label],
      ["Others' jobs", others.join(", ")],
    ),
    h(
      "ul.rows",
      node.tiles.slice(0, MAX_TILES).map(gpuRow),
      [...node.holders]
        .filter((holder) => !node.tiles.some(({ id }) => id === holder.id))
        .map(holderRow),
    ),
  ];
}

function reading({ busy, used }, node) {
  const parts = [busy >= 0 && `${busy}%`, used >= 0 && mib(used)].filter(Boolean);
  return parts.join(" · ") || (node.simulated ? "simulated" : "no reading");
}

function holderRow(holder) {
  return h(
    "li",
    { key: holder.id },
    tile({ kind: "held", colour: holder.colour, busy: -1 }),
    jobLink(holder.id),
    h("span.clip", holder.name),
    h("span.muted.push.nowrap", `${holder.owner} · ${counted(gpusHeld(holder), "GPU")}`),
  );
}

function jobList(holders, me) {
  const largest = holders.toSorted((a, b) => gpusHeld(b) - gpusHeld(a) || byName(a.id, b.id));
  const more = holders.length - JOBS_LISTED;
  return [
    heading(me.is_operator ? "Jobs" : "Your jobs", h("a", { href: "/queue" }, "All jobs")),
    h("ul.rows", largest.slice(0, JOBS_LISTED).map(holderRow)),
    more > 0 && h("p.muted.small", `And ${count(more)} more.`),
    !holders.length && empty("None is running."),
  ];
}

function totals(nodes, me) {
  const tiles = nodes.flatMap((node) => node.tiles);
  const of = (...kinds) => tiles.filter(({ kind }) => kinds.includes(kind)).length;
  const read = tiles.filter(({ busy }) => busy >= 0).map(({ busy }) => busy);
  const ready = nodes.filter((node) => !CLOSED.includes(node.state)).length;
  const held = of("held", "hidden", "outside");
  const unread = nodes.some((node) => node.simulated)
    ? "Simulated GPUs give no reading"
    : "No reading";
  const idle = read.filter((busy) => busy === 0).length;
  const wholly = nodes.filter(
    (n) => n.tiles.length && n.tiles.every(({ kind }) => kind === "free"),
  );
  return [
    stat(
      "GPUs held",
      [count(held), h("small", ` of ${count(tiles.length)}`)],
      meter(held / (tiles.length || 1), "GPUs held"),
    ),
    stat(
      "GPUs free",
      count(of("free")),
      note(
        counted(wholly.length, "whole node"),
        of("kept") > 0 && ` · ${count(of("kept"))} more reserved`,
      ),
    ),
    stat(
      me.is_operator ? "Use of held GPUs" : "Use of your GPUs",
      read.length ? `${Math.round(sum(read) / read.length)}%` : "–",
      note(read.length ? `${count(idle)} of ${count(read.length)} at 0%` : unread),
    ),
    stat(
      "Nodes in service",
      [count(ready), h("small", ` of ${count(nodes.length)}`)],
      note(`${count(nodes.length - ready)} down, drained or avoided`),
    ),
  ];
}

function legendOf(nodes, me, dense) {
  const kinds = new Set(nodes.flatMap((node) => node.tiles.map(({ kind }) => kind)));
  const held = `${me.is_operator ? "Held" : "Yours"}: a colour for each job, ${dense ? "paler where it is idle" : "filled as far as it is busy"}`;
  return [
    h("li", tile({ kind: "held", colour: 0, busy: dense ? -1 : 60 }), held),
    Object.entries(UNHELD).map(([kind, text]) => kinds.has(kind) && h("li", tile({ kind }), text)),
  ];
}
