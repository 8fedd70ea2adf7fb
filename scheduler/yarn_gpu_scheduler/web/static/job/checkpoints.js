// A job's checkpoints. Each opens to show its files.

import { call, poll } from "../common/api.js";
import { h, patch } from "../common/dom.js";
import { ago, bytes, count, number } from "../common/format.js";
import { button, cardFor, heading, pager, reportIn } from "../common/parts.js";
import { files } from "./files.js";

const ROWS = 8;

export function checkpoints(job_id) {
  const card = cardFor("Checkpoints", { hidden: true });
  const [top, notices, list] = [h("div"), h("div"), h("ul.use")];
  card.append(top, notices, list);
  const browser = files();
  const browserRow = h("li.opened", { key: "/" }, browser.element);
  let [offset, answer] = [0, null];
  let polling, wanted, loaded, opened;

  function row({ name, size_bytes, create_time, metrics }) {
    const toggle = () => {
      opened = opened === name ? null : name;
      if (opened) browser.show({ job_id, checkpoint: name });
      draw();
    };
    return h(
      "li",
      { key: name },
      h(
        ".line",
        button(name, toggle, {
          class: "link mono clip",
          title: "Show its files",
          "aria-expanded": String(opened === name),
        }),
        name === answer.last && h("span.tag", "last"),
        name === answer.best && h("span.tag.good", "best"),
        h("span.muted.push.nowrap", `${bytes(size_bytes)} · ${ago(create_time)}`),
      ),
      h(
        "span.muted.small.clip",
        Object.entries(metrics)
          .map(([key, value]) => `${key} ${number(value)}`)
          .join(" · "),
      ),
    );
  }

  function draw() {
    const { checkpoints: kept, best } = answer;
    if (offset >= kept.length) offset = 0;
    const page = kept.slice(offset, offset + ROWS);
    const turn = (to) => {
      offset = to;
      draw();
    };
    card.hidden = !kept.length && !notices.firstChild;
    patch(
      top,
      heading(
        "Checkpoints",
        h("span.count", count(kept.length)),
        pager("checkpoints", { offset, size: ROWS, shown: page.length, total: kept.length }, turn),
      ),
    );
    const shown = kept.filter((each) => page.includes(each) || each.name === best);
    patch(
      list,
      shown.map((each) => [row(each), each.name === opened && browserRow]),
    );
  }

  async function refresh() {
    const version = wanted;
    if (version !== loaded) answer = await call("ListCheckpoints", { job_id, page_size: 1000 });
    loaded = version;
    draw();
  }

  function update(job) {
    // With the minute, since pruning changes nothing else.
    const changed =
      wanted !==
      (wanted = `${job.state} ${job.checkpoint?.name} ${Math.floor(Date.now() / 60000)}`);
    if (polling && changed) polling.now();
    // Each one's age has changed.
    if (answer) draw();
    polling ??= poll(10000, refresh, (error) => {
      card.hidden &&= !error;
      reportIn(notices)(error);
    });
    return polling.first;
  }
  return { card, update };
}
