// Any jobs side by side: the settings in which they differ, and their curves on shared axes.

import { MAX_JOBS, coloursFor, curves } from "../charts/curves.js";
import { listFromUrl, saveInUrl } from "../common/address.js";
import { call, poll, wasRefused } from "../common/api.js";
import { h, patch } from "../common/dom.js";
import { count, duration } from "../common/format.js";
import {
  button,
  cardFor,
  empty,
  hasEnded,
  heading,
  jobLink,
  note,
  pill,
  problem,
  reportIn,
  runTime,
  swatch,
  table,
} from "../common/parts.js";

const MAX_SETTINGS = 12;
const MAX_CHARACTERS = 60;
const SUGGESTIONS = 6;
// These have a column of their own, or tell nothing about how a job trains.
const IGNORED = /^(name|sweep|after|workdir|notify)(\.|$)/;

const chosen = () => listFromUrl("jobs").slice(0, MAX_JOBS);

export async function show(main) {
  document.title = "Compare · yarn-gpu";
  const [list, notices, card, charts] = [h("div"), h("div"), cardFor("Jobs"), curves()];
  const change = (ids) => {
    saveInUrl({ jobs: ids.join() });
    polling.now();
  };
  const { field, suggestions } = search((id) => change([...chosen(), id]));
  card.append(heading("Jobs", field), suggestions, notices, list);
  main.append(h("header.title", h("h1", "Compare")), h(".stack", card, charts.card));
  let [colours, drawing] = [new Map(), null];

  async function refresh() {
    const [jobs, refusals] = [new Map(), []];
    const remove = (id) =>
      button("Remove", () => change(chosen().filter((each) => each !== id)), {
        class: "link",
        "aria-label": `Remove ${id}`,
      });
    for (const given of chosen()) {
      try {
        const { job } = await call("GetJob", { job_id: given });
        jobs.set(job.id, { ...job, given });
      } catch (error) {
        if (!wasRefused(error)) throw error;
        refusals.push(problem([error.message, " ", remove(given)]));
      }
    }
    const all = [...jobs.values()];
    colours = coloursFor([...jobs.keys()], colours);
    const columns = [
      ["Job", ({ id }) => [swatch(colours.get(id)), jobLink(id)], "nowrap bare"],
      ["Name", (job) => job.spec.name, "name bare"],
      ["State", (job) => pill(job.state), "bare"],
      ["Settings that differ", differences(all), "wide bare"],
      ["Step", (job) => job.progress && count(job.progress.step), "number"],
      ["Ran for", (job) => duration(runTime(job)), "number"],
      ["", (job) => remove(job.given), "number bare"],
    ];
    field.disabled = chosen().length >= MAX_JOBS;
    patch(
      list,
      refusals,
      listFromUrl("jobs").length > MAX_JOBS &&
        h("p.notice", `Only the first ${MAX_JOBS} jobs are shown.`),
      all.length
        ? table(columns, all, (job) => job.id)
        : empty("Add jobs by a part of their name."),
    );
    drawing = charts.update(
      all.map((job) => ({
        id: job.id,
        label: `${job.id} ${job.spec.name}`,
        colour: colours.get(job.id),
        finished: hasEnded(job) && job.end_time,
      })),
    );
  }
  const polling = poll(3000, refresh, reportIn(notices));
  await polling.first;
  await drawing;
}

function flattened(value, key = "") {
  if (value == null) return [];
  if (value.constructor !== Object)
    return [[key, typeof value === "string" ? value : JSON.stringify(value)]];
  return Object.entries(value).flatMap(([name, inner]) =>
    flattened(inner, key ? `${key}.${name}` : name),
  );
}

/** Returns a function that shows a job's values of the settings that differ, params first. */
function differences(jobs) {
  const settings = new Map(jobs.map((job) => [job.id, new Map(flattened(job.spec))]));
  const all = [...settings.values()];
  const keys = [...new Set(all.flatMap((each) => [...each.keys()]))]
    .filter((key) => !IGNORED.test(key) && all.some((each) => each.get(key) !== all[0].get(key)))
    .sort((a, b) => b.startsWith("params.") - a.startsWith("params."));
  return ({ id }) => {
    const texts = keys
      .filter((key) => settings.get(id).has(key))
      .map((key) => `${key}=${settings.get(id).get(key)}`);
    const cut = (text) =>
      text.length > MAX_CHARACTERS ? `${text.slice(0, MAX_CHARACTERS)}…` : text;
    return [
      texts.slice(0, MAX_SETTINGS).map((text) => h("code.setting", { title: text }, cut(text))),
      texts.length > MAX_SETTINGS && note(`and ${texts.length - MAX_SETTINGS} more`),
    ];
  };
}

/** A field that suggests jobs as a name is typed. */
function search(add) {
  const suggestions = h("div");
  const field = h("input", {
    type: "search",
    placeholder: "Add a job",
    "aria-label": "Add a job",
    oninput: () => polling.now(),
  });

  function row({ id, spec, owner, state }) {
    const pick = () => {
      field.value = "";
      patch(suggestions);
      field.focus();
      add(id);
    };
    return h(
      "li",
      { key: id },
      button("Add", pick, { "aria-label": `Add ${id}` }),
      h("span.mono.nowrap", id),
      h("span.clip", spec.name),
      note(owner),
      pill(state),
    );
  }

  async function refresh() {
    const text = field.value.trim();
    if (!text) return patch(suggestions);
    const { jobs } = await call("FindJobs", {
      filter: { text },
      page_size: chosen().length + SUGGESTIONS,
    });
    if (text !== field.value.trim()) return;
    const others = jobs.filter(({ id }) => !chosen().includes(id)).slice(0, SUGGESTIONS);
    patch(
      suggestions,
      others.length ? h("ul.rows.suggestions", others.map(row)) : empty("No other job matches."),
    );
  }
  const polling = poll(
    60000,
    refresh,
    (error) => error && patch(suggestions, problem(error.message)),
  );
  return { field, suggestions };
}
