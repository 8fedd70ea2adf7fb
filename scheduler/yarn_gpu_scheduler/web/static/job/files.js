// Browses the files of a job's outputs or of one checkpoint, and downloads them.

import { call, fetchJson, poll, wasRefused } from "../common/api.js";
import { h, patch } from "../common/dom.js";
import { bytes, counted } from "../common/format.js";
import { button, pager, problem } from "../common/parts.js";

const ROWS = 15;

/**
 * Has the browser save a file or a tar archive, and tells `report` how that goes. The browser
 * streams it to disk, so its size does not matter.
 */
async function download(wanted, report) {
  const { url } = await fetchJson("POST", "/downloads", wanted);
  h("a", { href: url, download: "" }).click();
  const following = poll(
    500,
    async () => {
      const { state, message } = await fetchJson("GET", `${url}/state`);
      report(state, message);
      if (["done", "failed"].includes(state)) following.end();
    },
    (error) => error && (report("failed", error.message), following.end()),
  );
}

/** `show` takes the fields of ListFolderRequest that choose the files, and a version of those. */
export function files(onListed = () => {}) {
  const element = h(".files");
  // What is being downloaded or has failed, by its name.
  const downloads = new Map();
  let [folder, offset] = ["", 0];
  let source, version, listed, listing, refusal, polling;

  function save(path) {
    const name = path || (source.checkpoint ?? "the outputs");
    const report = (state, message) => {
      if (state === "done") downloads.delete(name);
      else downloads.set(name, state === "failed" && message);
      draw();
    };
    for (const [each, failed] of downloads) if (failed) downloads.delete(each);
    report("waiting");
    download({ ...source, path }, report).catch((error) => report("failed", error.message));
  }

  function open(path, at = 0) {
    [folder, offset] = [path, at];
    polling.now();
  }

  function row({ name, size_bytes, files: below }) {
    const path = listing.folder ? `${listing.folder}/${name}` : name;
    return h(
      "li",
      { key: name },
      below
        ? button(`${name}/`, () => open(path), { class: "link mono" })
        : button(name, () => save(path), { class: "link mono", title: `Download ${path}` }),
      h("span.muted.push.nowrap", below > 0 && `${counted(below, "file")} · `, bytes(size_bytes)),
    );
  }

  function draw() {
    const {
      entries = [],
      warnings = [],
      total = 0,
      size_bytes,
      folder: here,
      offset: from,
    } = listing ?? {};
    const up = () => open(here.split("/").slice(0, -1).join("/"));
    patch(
      element,
      refusal && problem(refusal),
      warnings.map((text) => h("p.notice", text)),
      [...downloads].map(([name, failed]) =>
        failed
          ? problem(`The download of ${name} failed. ${failed}`)
          : h("p.muted.small", { role: "status" }, `Downloading ${name}…`),
      ),
      here &&
        h(
          ".line",
          { key: "place" },
          button("Up", up),
          h("span.mono.clip", { title: here }, `${here}/`),
        ),
      h("ul.rows", { key: "rows" }, entries.map(row)),
      listing && !total && h("p.muted", "No files."),
      total > 0 &&
        h(
          ".line",
          { key: "actions" },
          button(
            `Download ${here ? "this folder" : "all"} · ${bytes(size_bytes)}`,
            () => save(here),
            { key: "all", title: "As one tar archive" },
          ),
          pager("files", { offset: from, size: ROWS, shown: entries.length, total }, (at) =>
            open(here, at),
          ),
        ),
    );
  }

  /** Listing is slow for a job with many files, so it asks again only after a change. */
  async function refresh() {
    const request = { ...source, folder, offset, page_size: ROWS };
    const asked = JSON.stringify([request, version]);
    if (asked === listed) return;
    try {
      listing = {
        ...(await call("ListFolder", request)),
        folder: request.folder,
        offset: request.offset,
      };
      [listed, refusal] = [asked, null];
    } catch (error) {
      if (!wasRefused(error)) throw error;
      [listed, listing, refusal] = [null, null, error.message];
    }
    draw();
    onListed(Boolean(refusal || folder || listing.total || listing.warnings.length));
  }

  function show(newSource, newVersion) {
    const moved = JSON.stringify(source) !== JSON.stringify(newSource);
    const changed = moved || JSON.stringify(version) !== JSON.stringify(newVersion);
    [source, version] = [newSource, newVersion];
    if (moved) [folder, offset] = ["", 0];
    if (polling && changed) polling.now();
    return (polling ??= poll(5000, refresh)).first;
  }
  return { element, show };
}
