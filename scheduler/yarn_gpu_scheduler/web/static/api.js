// Calls to the scheduler. They take the API's requests, and answer as `--json` does.

const KEY = "session-key";
const stopped = new AbortController();

/** Hears "signed-out" and "reachable". */
export const events = new EventTarget();

export class Refusal extends Error {
  constructor({ reason, message }) {
    super(message);
    this.reason = reason;
  }
}

async function send(method, path, body, signal) {
  const tell = (name, detail) => events.dispatchEvent(new CustomEvent(name, { detail }));
  let response;
  try {
    response = await fetch(path, {
      method,
      body: body && JSON.stringify(body),
      headers: { "Content-Type": "application/json", "X-Session-Key": localStorage[KEY] ?? "" },
      signal: AbortSignal.any([stopped.signal, signal ?? stopped.signal]),
    });
  } catch (error) {
    if (error.name === "AbortError") throw error;
  }
  // A proxy answers so for a scheduler that is down.
  const reachable = Boolean(response) && response.status < 502;
  tell("reachable", reachable);
  if (!reachable)
    throw new Refusal({ reason: "UNREACHABLE", message: "The scheduler does not answer." });
  if (response.ok) return response;
  const isJson = response.headers.get("Content-Type")?.includes("json");
  const refusal = new Refusal(
    isJson ? (await response.json()).error : { reason: "FAILED", message: await response.text() },
  );
  if (response.status === 401 && path !== "/session") tell("signed-out", refusal.message);
  throw refusal;
}

export async function signIn(code) {
  localStorage[KEY] = (await (await send("POST", "/session", { code })).json()).key;
}

export async function whoAmI() {
  return (await send("GET", "/session")).json();
}

export async function signOut() {
  await send("DELETE", "/session");
  localStorage.removeItem(KEY);
}

/** Ends every call and every `poll`. */
export function stop() {
  stopped.abort();
}

export async function call(name, request = {}) {
  return (await send("POST", `/api/${name}`, request)).json();
}

export async function download(name, request) {
  return (await send("POST", `/api/${name}`, request)).blob();
}

export async function* stream(name, request, signal) {
  const response = await send("POST", `/api/${name}`, request, signal);
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let rest = "";
  for (let piece; !(piece = await reader.read()).done;) {
    const lines = (rest + piece.value).split("\n");
    rest = lines.pop();
    for (const line of lines) yield JSON.parse(line);
  }
}

/**
 * Runs `step` now, and then `everyMs` after each run while the tab is in sight. A slow scheduler
 * is asked less often. Returns `now`, which runs it early, and `first`, the first run.
 */
export function poll(everyMs, step, failed = () => {}) {
  let timer, running, again;
  async function run() {
    const began = performance.now();
    clearTimeout(timer);
    try {
      await step();
    } catch (error) {
      if (error instanceof Refusal) {
        if (!["UNREACHABLE", "UNAUTHENTICATED"].includes(error.reason)) failed(error);
      } else if (error.name !== "AbortError") reportError(error);
    }
    const pauseMs = Math.max(everyMs, Math.min(15000, 4 * (performance.now() - began)));
    timer = setTimeout(() => document.hidden || now(), again ? 0 : pauseMs);
    running = again = null;
  }
  function now() {
    if (stopped.signal.aborted) return null;
    again = Boolean(running);
    return (running ??= run());
  }
  document.addEventListener("visibilitychange", () => document.hidden || now());
  return { now, first: now() };
}
