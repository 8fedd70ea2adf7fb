// A job's log: its last lines, new ones as they are printed, and earlier ones on request.

import { connection, stream, wasRefused } from "../common/api.js";
import { h, patch } from "../common/dom.js";
import { dated, plain, seconds, sum } from "../common/format.js";
import { button, hasEnded, heading, roleLabel, rolesOf } from "../common/parts.js";

const TAIL = 200;
const EARLIER = 500;
const MAX_LINES = 3000;
const MAX_CHARACTERS = 10000;
// More lines than this within FLOOD_MS cannot be read, so it skips to the end.
const FLOOD_LINES = 3000;
const FLOOD_MS = 3000;

function row(line) {
  let text = plain(line.text);
  if (text.length > MAX_CHARACTERS)
    text = `${text.slice(0, MAX_CHARACTERS)}… (\`yarn-gpu logs\` has the rest)`;
  const source = `${roleLabel(line)} ${line.rank == null ? "--" : `r${line.rank}`}`.trim();
  const tag = `${dated(seconds(line.time))} #${line.attempt} ${source}`;
  return h(
    ".row",
    { class: line.stream === "STDERR" && "stderr", "data-tag": tag },
    h("bdi", text),
  );
}

export function logs(job_id) {
  const selector = (label, before) =>
    h("select", { "aria-label": label, onchange: () => (before?.(), restart()) });
  // A rank has one role, so choosing one of these clears the other.
  const role = selector("Role", () => (rank.value = ""));
  const rank = selector("Rank", () => (role.value = ""));
  const attempt = selector("Attempt");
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
  const controls = h("span.line.push", latest, role, rank, attempt);
  const card = h("section.card", { "aria-label": "Log" }, heading("Log", status, controls), pane);
  const shown = Promise.withResolvers();
  // `cursor` is where the lines shown end, and `before` where they begin.
  let job, reading, answered, cursor, before, paused, loading, readThrough;
  let generation = 0;

  const filters = () => ({
    job_id,
    role: role.value,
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
      for (let over = lineCount() - MAX_LINES; over > 0 && batches.children.length > 1;) {
        const oldest = batches.firstChild;
        over -= oldest.childElementCount;
        if (oldest.end) beginAt(oldest.end);
        oldest.remove();
      }
      pane.scrollTop = pane.scrollHeight;
    } else if (lineCount() > 2 * MAX_LINES) paused = true;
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
    // A stream that goes on from a cursor is silent until the next line.
    answered = !replace;
    let [since, recent] = [Date.now(), 0];
    try {
      const request = { ...filters(), follow: true, tail: TAIL, cursor: cursor ?? "" };
      for await (const response of stream("StreamLogs", request, mine.signal)) {
        if (mine.signal.aborted) break;
        answered = true;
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
      // After any other error, the next update continues from the cursor.
      if (wasRefused(error)) {
        batches.replaceChildren(h(".row.stderr", error.message));
        cursor = null;
      }
    }
    mine.abort();
    showStatus();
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

  function options(select, noun, values) {
    select.hidden = values.length < 2 && !select.value;
    if (select.length === values.length + 1) return;
    const each = values.map((value) => h("option", { value: `${value}` }, `${noun} ${value}`));
    const chosen = select.value;
    patch(select, h("option", { value: "" }, `All ${noun.toLowerCase()}s`), each);
    select.value = chosen;
  }

  pane.onscroll = () => (latest.hidden = atEnd() && !paused);
  // A browser has only six connections to a host, for all its tabs.
  document.addEventListener("visibilitychange", () => document.hidden && reading?.abort());

  function showStatus() {
    const open = connection.reachable && answered && !reading.signal.aborted;
    const live = job.state === "RUNNING" && open && !paused;
    status.textContent = paused ? "Paused while you read" : live ? "Live" : "";
    if (!connection.reachable && !readThrough) status.textContent = "Not connected";
    status.classList.toggle("live", live);
  }

  function update(now) {
    job = now;
    // An earlier attempt may have had more ranks.
    const earlierRanks = job.attempts.map(({ workers }) => sum(workers.map((each) => each.ranks)));
    const ranks = sum(job.groups.map((each) => each.workers * each.ranks_per_worker));
    options(role, "Role", rolesOf(job));
    options(rank, "Rank", [...Array(Math.max(ranks, ...earlierRanks)).keys()]);
    options(
      attempt,
      "Attempt",
      job.attempts.map(({ number }) => number),
    );
    batches.dataset.none = hasEnded(job) ? "It printed nothing." : "Nothing has been printed yet.";
    if (!hasEnded(job) && !attempt.value) readThrough = null;
    // A stream may hang for ever on a connection that has died, so a new one takes its place.
    if (connection.reachable) follow();
    else reading?.abort();
    showStatus();
    return shown.promise;
  }
  return { card, update };
}
