// A job's log: its last lines, new ones as they are printed, and earlier ones on request.

import { Refusal, stream } from "./api.js";
import { h, patch } from "./dom.js";
import { clock, seconds } from "./format.js";
import { button, hasEnded, heading } from "./parts.js";

const TAIL = 200;
const EARLIER = 500;
const MOST_LINES = 3000;
const MOST_CHARACTERS = 10000;
// More lines than this within FLOOD_MS cannot be read, so it skips to the end.
const FLOOD_LINES = 3000;
const FLOOD_MS = 3000;
const ESCAPES = /\x1b(\[[0-?]*[ -/]*[@-~]|\][^\x07\x1b]*(\x07|\x1b\\)?)|[\x00-\x08\x0b-\x1f\x7f]/g;

function row(line) {
  // A progress bar redraws itself after a carriage return.
  let text = line.text.replace(/\r+$/, "").split("\r").at(-1).replace(ESCAPES, "");
  if (text.length > MOST_CHARACTERS)
    text = `${text.slice(0, MOST_CHARACTERS)}… (\`yarn-gpu logs\` has the rest)`;
  const tag = `${clock(seconds(line.time))} #${line.attempt} ${line.rank == null ? "--" : `r${line.rank}`}`;
  return h(
    ".row",
    { class: line.stream === "STDERR" && "stderr", "data-tag": tag },
    h("bdi", text),
  );
}

export function logs(job_id) {
  const choice = (label) => h("select", { "aria-label": label, onchange: () => restart() });
  const [rank, attempt] = [choice("Rank"), choice("Attempt")];
  const status = h("span.muted.small");
  const earlier = button("Load earlier lines", loadEarlier, { hidden: true, class: "earlier" });
  const latest = button("Jump to the end", () => restart(), { hidden: true });
  const batches = h(".batches");
  const pane = h(
    ".log",
    { tabindex: 0, role: "region", "aria-label": "Log lines" },
    earlier,
    batches,
  );
  const controls = h("span.line.push", latest, rank, attempt);
  const card = h("section.card", { "aria-label": "Log" }, heading("Log", status, controls), pane);
  const shown = Promise.withResolvers();
  // `cursor` is where the lines shown end, and `before` where they begin.
  let job, reading, cursor, before, paused, loading, readThrough;
  let generation = 0;

  const filters = () => ({
    job_id,
    rank: rank.value || undefined,
    attempt: attempt.value || undefined,
  });
  const atEnd = () => pane.scrollHeight - pane.scrollTop - pane.clientHeight < 30;
  const lineCount = () =>
    [...batches.children].reduce((total, batch) => total + batch.childElementCount, 0);

  function beginAt(token) {
    before = token;
    if (!token && document.activeElement === earlier) pane.focus();
    earlier.hidden = !token;
  }

  function restart() {
    cursor = paused = readThrough = null;
    generation++;
    reading?.abort();
    follow();
  }

  function append({ lines, cursor: end }, replace) {
    const stick = replace || atEnd();
    if (replace) batches.replaceChildren();
    if (lines.length) batches.append(Object.assign(h("div", lines.map(row)), { end }));
    if (stick) {
      for (let over = lineCount() - MOST_LINES; over > 0 && batches.children.length > 1;) {
        const oldest = batches.firstChild;
        over -= oldest.childElementCount;
        if (oldest.end) beginAt(oldest.end);
        oldest.remove();
      }
      pane.scrollTop = pane.scrollHeight;
    } else if (lineCount() > 2 * MOST_LINES) paused = true;
  }

  async function follow() {
    const version = `${job.state} ${job.attempts.length}`;
    if (
      (reading && !reading.signal.aborted) ||
      paused ||
      document.hidden ||
      readThrough === version
    )
      return;
    const mine = (reading = new AbortController());
    let replace = !cursor;
    let [since, recent] = [Date.now(), 0];
    try {
      const request = { ...filters(), follow: true, tail: TAIL, cursor: cursor ?? "" };
      for await (const response of stream("StreamLogs", request, mine.signal)) {
        if (mine.signal.aborted) break;
        if (!cursor) beginAt(response.earlier);
        cursor = response.cursor;
        if (response.lines.length || !before) {
          append(response, replace);
          replace = false;
        }
        if (response.lines.length || !before) shown.resolve();
        if (Date.now() - since > FLOOD_MS) [since, recent] = [Date.now(), 0];
        if ((recent += response.lines.length) > FLOOD_LINES && atEnd()) {
          cursor = null;
          generation++;
        }
        if (paused || !cursor) mine.abort();
      }
      if (!mine.signal.aborted) readThrough = version;
      if (replace && !mine.signal.aborted) batches.replaceChildren();
    } catch (error) {
      // Any other break is mended by the next update, from the cursor.
      if (error instanceof Refusal && error.reason !== "UNREACHABLE") {
        batches.replaceChildren(h(".row.stderr", error.message));
        cursor = null;
      }
    }
    mine.abort();
    shown.resolve();
  }

  async function loadEarlier() {
    if (loading) return;
    loading = true;
    const mine = generation;
    try {
      const responses = [];
      for await (const each of stream("StreamLogs", { ...filters(), tail: EARLIER, before }))
        responses.push(each);
      if (mine !== generation) return;
      const fromEnd = pane.scrollHeight - pane.scrollTop;
      batches.prepend(
        Object.assign(h("div", responses.flatMap(({ lines }) => lines).map(row)), { end: before }),
      );
      beginAt(responses[0].earlier);
      pane.scrollTop = pane.scrollHeight - fromEnd;
    } catch (error) {
      status.textContent = error.message;
    } finally {
      loading = false;
    }
  }

  function options(select, noun, first, length) {
    select.hidden = length < 2;
    if (select.length === length + 1) return;
    const each = Array.from({ length }, (_, index) =>
      h("option", { value: `${first + index}` }, `${noun} ${first + index}`),
    );
    patch(select, h("option", { value: "" }, `All ${noun.toLowerCase()}s`), each);
  }

  pane.onscroll = () => (latest.hidden = atEnd() && !paused);
  // A browser has only six connections to a host, for all its tabs.
  document.addEventListener("visibilitychange", () => document.hidden && reading?.abort());

  function update(now) {
    job = now;
    options(rank, "Rank", 0, job.workers * job.ranks_per_worker);
    options(attempt, "Attempt", 1, job.attempts.length);
    const live = job.state === "RUNNING" && !readThrough;
    status.textContent = paused ? "Paused while you read" : live ? "Live" : "";
    status.classList.toggle("live", live && !paused);
    batches.dataset.none = hasEnded(job) ? "It printed nothing." : "Nothing has been printed yet.";
    if (!hasEnded(job) && !attempt.value) readThrough = null;
    follow();
    return shown.promise;
  }
  return { card, update };
}
