// A list of jobs that follows the page's filters.

import { fromUrl, offsetFromUrl, saveInUrl } from "../common/address.js";
import { poll } from "../common/api.js";
import { h, patch } from "../common/dom.js";
import { count } from "../common/format.js";
import { cardFor, empty, heading, pager, reportIn, table } from "../common/parts.js";

const FILTERS = ["text", "owner", "queue"];

/**
 * Makes one card from a source, and calls `changed` after each refresh. `choices` are the values of
 * the state filter that show it. It hides while it is empty, unless `none` has words for that.
 */
export function list({ title, choices, none, columns, size, load, drawn }, changed) {
  const card = cardFor(title, { hidden: true });
  const [notices, content, key] = [h("div"), h("div"), title.toLowerCase()];
  card.append(notices, content);

  async function refresh() {
    const [state, offset] = [fromUrl("state"), offsetFromUrl(key)];
    const filter = Object.fromEntries(FILTERS.map((name) => [name, fromUrl(name)]));
    const isChosen = !state || choices.includes(state);
    const { jobs, total, more } = isChosen
      ? await load({ filter, offset, page_size: size }, state)
      : { jobs: [] };
    if (offset && !jobs.length) {
      saveInUrl({ [key]: total ? Math.floor((total - 1) / size) * size : 0 });
      return refresh();
    }
    const turn = (to) => {
      saveInUrl({ [key]: to });
      polling.now();
    };
    card.hidden = !jobs.length && Boolean(!none || state || Object.values(filter).some(Boolean));
    patch(
      content,
      heading(
        title,
        total != null && h("span.count", count(total)),
        pager(`${key} jobs`, { offset, size, shown: jobs.length, total, more }, turn),
      ),
      jobs.length ? table(columns, jobs, (job) => job.id) : empty(none),
    );
    drawn?.(card);
  }
  const polling = poll(2000, refresh, (error) => {
    card.hidden &&= !error;
    if (error) patch(content, heading(title));
    reportIn(notices)(error);
    changed();
  });
  return { card, ...polling };
}
