// Signs in, and shows the page that the address names.

import * as api from "./api.js";
import { h } from "./dom.js";
import { jobUrl, problem } from "./parts.js";

const main = document.getElementById("main");
const byId = (id) => document.getElementById(id);
const [, section, named = ""] = location.pathname.split("/");
const jobId = unescaped(named);
const page = import(
  { "": "./cluster.js", queue: "./queue.js", jobs: "./job.js", sweeps: "./sweep.js" }[section]
);

function unescaped(text) {
  try {
    return decodeURIComponent(text);
  } catch {
    return text;
  }
}

function showSignedOut(why) {
  api.stop();
  for (const part of document.querySelectorAll(".signed-in, #offline, dialog")) part.hidden = true;
  document.title = "Sign in · yarn-gpu";
  // It is shown to be pasted into a shell, and anyone can write a link.
  const job = /^(sweep-)?\d+(-[a-z]+)?$/.test(jobId) ? ` ${jobId}` : "";
  main.replaceChildren(
    h(
      "section.card.lone",
      h("img", { src: "/static/icon.svg", alt: "", width: 40, height: 40 }),
      h("h1", "Sign in from your terminal"),
      why && h("p.notice", { role: "alert" }, why),
      h("p", "Run this where you submit jobs, and open the link that it prints."),
      h("pre.command", `yarn-gpu dashboard${job}`),
      h("p.muted", "Each link works once. A restart of the scheduler signs everyone out."),
    ),
  );
  main.dataset.ready = "signed-out";
}

function wireHeader() {
  byId("theme").onclick = () => {
    const root = document.documentElement.dataset;
    const system = matchMedia("(prefers-color-scheme: dark)").matches ? "dark" : "light";
    const wanted = (root.theme || system) === "dark" ? "light" : "dark";
    root.theme = localStorage.theme = wanted === system ? "" : wanted;
  };
  byId("sign-out").onclick = () =>
    api.signOut().then(
      () => showSignedOut("You have signed out."),
      (error) => error.reason === "UNAUTHENTICATED" && showSignedOut("You have signed out."),
    );
  byId("find").onkeydown = ({ key, target }) => {
    if (key === "Enter" && target.value.trim()) location.assign(jobUrl(target.value.trim()));
  };
  addEventListener("keydown", (event) => {
    if (event.key === "/" && !event.target.matches("input, select")) {
      event.preventDefault();
      byId("find").focus();
    }
  });
  // Pasting a link to the page that is open does not load it again.
  addEventListener("hashchange", () => location.hash.startsWith("#login=") && location.reload());
  api.events.addEventListener("reachable", ({ detail }) => (byId("offline").hidden = detail));
  api.events.addEventListener("signed-out", ({ detail }) => showSignedOut(detail));
}

async function start() {
  let why = "";
  if (location.hash.startsWith("#login=")) {
    const code = location.hash.slice("#login=".length);
    history.replaceState(null, "", location.pathname + location.search);
    await api.signIn(code).catch((error) => (why = error.message));
  }
  let me;
  try {
    me = await api.whoAmI();
  } catch (error) {
    if (error.reason === "UNAUTHENTICATED") return showSignedOut(why);
    if (error.reason === "UNREACHABLE") return setTimeout(start, 2000);
    return main.replaceChildren(problem(error.message));
  }
  byId("user").textContent = me.is_operator ? `${me.user} · operator` : me.user;
  for (const part of document.querySelectorAll(".signed-in")) part.hidden = false;
  document.querySelector(`nav a[href="/${section}"]`)?.setAttribute("aria-current", "page");
  await (await page).show(main, me, jobId);
  main.dataset.ready ??= "page";
}

wireHeader();
start();
