// Signs this browser in and out, and keeps all its tabs on one session.

import { fetchJson, connection } from "./api.js";

const KEY = "session-key";
// A scheduler that is frozen accepts connections, and only a timeout shows that.
const TIMEOUT_MS = 5000;

// A tab keeps the key that it was loaded with, so it never gets another user's answers.
connection.key = localStorage.getItem(KEY) ?? "";

export async function signIn(code) {
  ({ key: connection.key } = await fetchJson("POST", "/session", { code }));
  localStorage.setItem(KEY, connection.key);
}

export const whoAmI = () => fetchJson("GET", "/session", null, TIMEOUT_MS);

/**
 * Forgets the key at once. No call works without it, so this browser's access ends even if the
 * scheduler cannot be told. Resolves to whether it was told.
 */
export function signOut() {
  localStorage.removeItem(KEY);
  const request = fetchJson("DELETE", "/session", null, TIMEOUT_MS);
  connection.key = "";
  return request.then(
    () => true,
    (error) => error.reason === "UNAUTHENTICATED",
  );
}

/** Calls `changed` when another tab has signed in or out, with whether the browser is signed in. */
export function onOtherTab(changed) {
  function compare() {
    const key = localStorage.getItem(KEY) ?? "";
    if (key === connection.key) return;
    if (!key) connection.key = "";
    changed(Boolean(key));
  }
  addEventListener("storage", compare);
  // Back can bring a page out of the browser's memory, which has missed the events since.
  addEventListener("pageshow", ({ persisted }) => persisted && compare());
}
