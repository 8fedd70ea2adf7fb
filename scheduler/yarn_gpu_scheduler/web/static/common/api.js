// Calls to the scheduler. They take the API's requests, and answer as `--json` does.

const CALL_TIMEOUT_MS = 120000;
const stopped = new AbortController();

/** Emits the events "signed-out" and "connection". */
export const events = new EventTarget();
/** `key` proves the session. `answeredMs` is when the scheduler last answered. */
export const connection = { key: "", reachable: true, answeredMs: null };

/** A call that has failed. Its `reason` is the API's, or UNREACHABLE. */
class Refusal extends Error {
  constructor({ reason, message }) {
    super(message);
    this.reason = reason;
  }
}

/** Whether the scheduler has answered with an error, as opposed to not answering at all. */
export const wasRefused = (error) => error instanceof Refusal && error.reason !== "UNREACHABLE";

const emit = (name, detail) => events.dispatchEvent(new CustomEvent(name, { detail }));

function unreachable() {
  connection.reachable = false;
  emit("connection");
  return new Refusal({ reason: "UNREACHABLE", message: "The scheduler does not answer." });
}

/** Turns a broken connection or a timeout into a Refusal. */
function rethrowAsUnreachable(error) {
  throw error.name === "AbortError" ? error : unreachable();
}

async function send(method, path, body, signal) {
  const response = await fetch(path, {
    method,
    body: body && JSON.stringify(body),
    headers: { "Content-Type": "application/json", "X-Session-Key": connection.key },
    signal,
  }).catch(rethrowAsUnreachable);
  // A proxy gives such a status for a scheduler that is down.
  if (response.status >= 502) throw unreachable();
  const wasReachable = connection.reachable;
  Object.assign(connection, { reachable: true, answeredMs: Date.now() });
  if (!wasReachable) emit("connection");
  if (response.ok) return response;
  const isJson = response.headers.get("Content-Type")?.includes("json");
  const refusal = new Refusal(
    isJson ? (await response.json()).error : { reason: "FAILED", message: await response.text() },
  );
  if (response.status === 401 && path !== "/session") emit("signed-out", refusal.message);
  throw refusal;
}

/** Makes one request, and returns its JSON. Unlike `call`, it works after `stop`. */
export async function fetchJson(method, path, body, timeoutMs = CALL_TIMEOUT_MS) {
  const response = await send(method, path, body, AbortSignal.timeout(timeoutMs));
  return response.json().catch(rethrowAsUnreachable);
}

/** Ends every call and every `poll`. */
export function stop() {
  stopped.abort();
}

export async function call(name, request = {}) {
  stopped.signal.throwIfAborted();
  const answer = await fetchJson("POST", `/api/${name}`, request);
  // An answer that arrives after a sign-out must not be drawn.
  stopped.signal.throwIfAborted();
  return answer;
}

/** Returns every page of a list. The scheduler does its own work between them. */
export async function pages(name, request) {
  const all = [await call(name, request)];
  for (let page_token; (page_token = all.at(-1).next_page_token);)
    all.push(await call(name, { ...request, page_token }));
  return all;
}

export async function* stream(name, request, signal = stopped.signal) {
  const either = AbortSignal.any([stopped.signal, signal]);
  const response = await send("POST", `/api/${name}`, request, either);
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let rest = "";
  for (let piece; !(piece = await reader.read()).done;) {
    const lines = (rest + piece.value).split("\n");
    rest = lines.pop();
    for (const line of lines) yield JSON.parse(line);
  }
}

/**
 * Runs `step` now, and then `everyMs` after each run while the tab is visible. A slow scheduler
 * is asked less often. `report` gets each refusal, and null after each success. Returns `now`,
 * which runs it early, `first`, the first run, and `end`.
 */
export function poll(everyMs, step, report = () => {}) {
  let timer, running, again, ended;
  async function run() {
    const began = performance.now();
    clearTimeout(timer);
    try {
      await step();
      report(null);
    } catch (error) {
      if (error instanceof Refusal) {
        if (!["UNREACHABLE", "UNAUTHENTICATED"].includes(error.reason)) report(error);
      } else if (error.name !== "AbortError") reportError(error);
    }
    const pauseMs = Math.max(everyMs, Math.min(15000, 4 * (performance.now() - began)));
    timer = setTimeout(() => document.hidden || now(), again ? 0 : pauseMs);
    running = again = null;
  }
  function now() {
    if (ended || stopped.signal.aborted) return null;
    again = Boolean(running);
    return (running ??= run());
  }
  document.addEventListener("visibilitychange", () => document.hidden || now());
  return { now, first: now(), end: () => (ended = true) };
}
