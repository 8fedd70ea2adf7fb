// The best jobs of the sweep that a job belongs to.

import { call, poll } from "../common/api.js";
import { h, patch } from "../common/dom.js";
import { numbers } from "../common/format.js";
import { cardFor, heading, jobLink, paramsOf, pill, reportIn, sweepUrl } from "../common/parts.js";

const ROWS = 8;

export function sweep({ id, sweep_id }) {
  const [notices, content] = [h("div"), h("div")];
  const card = cardFor("Sweep", { hidden: !sweep_id });
  card.append(
    heading("Sweep", h("a.mono", { href: sweepUrl(sweep_id) }, sweep_id)),
    notices,
    content,
  );

  async function refresh() {
    const { jobs, best, best_job_id, message } = (await call("GetSweep", { sweep_id })).sweep;
    const shown = jobs.filter((job, index) => index < ROWS || job.id === id);
    const metrics = shown.map((job) => new Map(Object.entries(job.progress?.metrics ?? {})));
    const values = numbers(metrics.map((each) => each.get(best?.metric)));
    const row = (job, index) =>
      h(
        "li",
        { key: job.id, "aria-current": job.id === id && "true" },
        h(
          ".line",
          jobLink(job.id),
          pill(job.state),
          job.id === best_job_id && h("span.tag.good", "best"),
          metrics[index].has(best?.metric) && h("b.push", values[index]),
        ),
        h("span.muted.small.clip", paramsOf(job)),
      );
    const order =
      best && ` Ranked by ${best.direction === "MAX" ? "highest" : "lowest"} ${best.metric}.`;
    patch(content, h("p.muted.small", message, order), h("ul.use", shown.map(row)));
  }
  const loaded = sweep_id && poll(5000, refresh, reportIn(notices)).first;
  return { card, update: () => loaded };
}
