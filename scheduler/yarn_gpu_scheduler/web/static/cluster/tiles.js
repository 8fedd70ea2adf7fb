// A tile for each GPU: who holds it, and in which colour.

import { h } from "../common/dom.js";
import { COLOURS, colour, workerGpus } from "../common/parts.js";

export const CLOSED = ["DOWN", "DRAINED", "DRAINING", "AVOIDED"];
export const UNHELD = {
  hidden: "Other users' jobs",
  outside: "Other YARN applications",
  kept: "Reserved for a waiting job",
  closed: "Out of service",
  free: "Free",
};

/** Gives each node a tile for each GPU. The tiles are not in the order of the devices. */
export function withTiles(nodes, holders) {
  const named = new Map(
    nodes.map((node) => [node.name, { ...node, tiles: [], holders: new Set() }]),
  );
  for (const holder of holders) {
    let first = 0;
    workerGpus(holder).forEach((gpus, worker) => {
      const node = named.get(holder.nodes[worker]);
      node?.holders.add(holder);
      for (let index = first; node && index < first + gpus; index++) {
        const [busy, used] = [
          holder.busy_percent[index] ?? -1,
          holder.used_memory_mib[index] ?? -1,
        ];
        node.tiles.push({
          kind: "held",
          id: holder.id,
          name: holder.name,
          colour: holder.colour,
          busy,
          used,
        });
      }
      first += gpus;
    });
  }
  for (const node of named.values()) {
    const total = node.total?.gpus ?? 0;
    const upTo = (length, kind) => {
      while (node.tiles.length < Math.min(length, total)) node.tiles.push({ kind });
    };
    upTo(node.reserved?.gpus ?? 0, "hidden");
    upTo(node.tiles.length + (node.other_use?.gpus ?? 0), "outside");
    if (CLOSED.includes(node.state)) upTo(total, "closed");
    // GPUs that a stopping job has given up are not free if the job that stopped it waits for more.
    upTo(total - (node.free?.gpus ?? 0), "kept");
    upTo(total, "free");
  }
  return [...named.values()];
}

export function tile({ kind, colour: index, busy }, labelled) {
  if (kind !== "held") return h("i.gpu", { class: kind });
  const style = `--colour: ${colour(index)}; --busy: ${busy >= 0 ? busy : 100}%`;
  return h("i.gpu.held", { style }, labelled && busy >= 0 && `${busy}`);
}

/** One background for all of a node's GPUs: thousands of tiles would be slow to draw. */
export function stripes(tiles) {
  const colours = tiles.map(({ kind, colour: index, busy }) => {
    if (kind !== "held") return `var(--${kind})`;
    const strength = busy < 0 ? 72 : 22 + busy / 2;
    return `color-mix(in srgb, ${colour(index)} ${strength}%, var(--card))`;
  });
  const stops = colours.flatMap((colour, index) =>
    colour === colours[index + 1] ? [] : `${colour} 0 ${(100 * (index + 1)) / tiles.length}%`,
  );
  return stops.length ? `linear-gradient(to right, ${stops})` : "none";
}

/** Gives each holder a colour that no other on its nodes has. It keeps its `earlier` one if it can. */
export function assignColours(holders, earlier) {
  const kept = new Map(earlier.map(({ id, colour }) => [id, colour]));
  const [onNode, uses] = [new Map(), Array(COLOURS).fill(0)];
  for (const holder of holders.toSorted((a, b) => kept.has(b.id) - kept.has(a.id))) {
    const taken = new Set(holder.nodes.flatMap((name) => onNode.get(name) ?? []));
    const usual = [...uses.keys()].sort((a, b) => uses[a] - uses[b]);
    let chosen = [kept.get(holder.id), ...usual].find((each) => each != null && !taken.has(each));
    for (let extra = COLOURS; chosen == null; extra++) if (!taken.has(extra)) chosen = extra;
    holder.colour = chosen;
    if (chosen < COLOURS) uses[chosen]++;
    for (const name of new Set(holder.nodes))
      onNode.set(name, [...(onNode.get(name) ?? []), chosen]);
  }
}
