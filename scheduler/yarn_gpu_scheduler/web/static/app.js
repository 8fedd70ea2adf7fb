// The frame around every page: it signs in, shows the page, and says when the page is out of date.

import { connection, events, poll, stop } from "./common/api.js";
import { h } from "./common/dom.js";
import { duration, moment } from "./common/format.js";
import { jobUrl, problem } from "./common/parts.js";
import { onOtherTab, signIn, signOut, whoAmI } from "./common/session.js";

const PAGES = { "": "cluster", jobs: "job", sweeps: "sweep" };
const ID = /^(sweep-)?\d+-[a-z]{5}$/;

const byId = (id) => document.getElementById(id);
const [, section, named = ""] = location.pathname.split("/");
const jobId = unescaped(named);
const page = import(`./${PAGES[section] ?? section}/page.js`);
let signedOut = false;

function unescaped(text) {
  try {
    return decodeURIComponent(text);
  } catch {
    return text;
  }
}

function showSignedOut(why) {
  stop();
  signedOut = true;
  showConnection();
  for (const part of document.querySelectorAll(".signed-in")) part.hidden = true;
  document.querySelector("dialog")?.close();
  document.title = "Sign in · yarn-gpu";
  // It is shown to be pasted into a shell, and anyone can write a link.
  const job = /^(sweep-)?\d+(-[a-z]+)?$/.test(jobId) ? ` ${jobId}` : "";
  const card = h(
    "section.card.lone",
    h("img", { src: "/static/icon.svg", alt: "", width: 40, height: 40 }),
    h("h1", "Sign in from your terminal"),
    why && h("p.notice", { role: "alert" }, why),
    h("p", "Run this where you submit jobs, and open the link that it prints."),
    h("pre.command", `yarn-gpu dashboard${job}`),
    h("p.muted", "Each link works once. A restart of the scheduler signs everyone out."),
  );
  // The page still holds the old element, and must not draw into the new one.
  byId("main").replaceWith(
    h("main", { id: "main", tabindex: -1, "data-ready": "signed-out" }, card),
  );
}

function showConnection() {
  const stale = !connection.reachable && !signedOut;
  const answeredS = connection.answeredMs / 1000;
  const age = `This page is from ${moment(answeredS)}, ${duration(Date.now() / 1000 - answeredS)} ago. `;
  byId("offline").hidden = !stale;
  byId("offline").textContent =
    `The scheduler does not answer. ${answeredS ? age : ""}Trying again.`;
  document.body.classList.toggle("stale", stale);
}

function wireHeader() {
  byId("theme").onclick = () => {
    const root = document.documentElement.dataset;
    const system = matchMedia("(prefers-color-scheme: dark)").matches ? "dark" : "light";
    const wanted = (root.theme || system) === "dark" ? "light" : "dark";
    root.theme = localStorage.theme = wanted === system ? "" : wanted;
  };
  byId("sign-out").onclick = async () => {
    const signingOut = signOut();
    showSignedOut("You have signed out.");
    if (!(await signingOut))
      showSignedOut(
        "You have signed out. The scheduler did not answer, but this browser no longer has its key.",
      );
  };
  byId("find").onkeydown = ({ key, target }) => {
    const text = target.value.trim();
    if (key !== "Enter" || !text) return;
    const isOne = ID.test(text) || text === "last";
    location.assign(isOne ? jobUrl(text) : `/queue?${new URLSearchParams({ text })}`);
  };
  addEventListener("keydown", (event) => {
    if (event.key === "/" && !event.target.matches("input, select")) {
      event.preventDefault();
      byId("find").focus();
    }
  });
  // Pasting a link to the page that is open does not load it again.
  addEventListener("hashchange", () => location.hash.startsWith("#login=") && location.reload());
  events.addEventListener("connection", showConnection);
  events.addEventListener("signed-out", ({ detail }) => signedOut || showSignedOut(detail));
  onOtherTab((signedIn) => {
    showSignedOut(!signedIn && "You have signed out in another tab.");
    if (signedIn) location.reload();
  });
}

/** Notices a scheduler that has stopped answering, or a session that has ended, on any page. */
async function checkSession() {
  await whoAmI().catch((error) => {
    if (error.reason === "UNAUTHENTICATED" && !signedOut) showSignedOut(error.message);
  });
}

async function start(why = "") {
  const main = byId("main");
  if (location.hash.startsWith("#login=")) {
    const code = location.hash.slice("#login=".length);
    history.replaceState(null, "", location.pathname + location.search);
    await signIn(code).catch((error) => (why = error.message));
  }
  let me;
  try {
    me = await whoAmI();
  } catch (error) {
    if (error.reason === "UNAUTHENTICATED") return showSignedOut(why);
    if (error.reason === "UNREACHABLE") return setTimeout(start, 2000, why);
    return main.replaceChildren(problem(error.message));
  }
  if (signedOut) return;
  if (why)
    main.before(h("p.banner.signed-in", { role: "alert" }, `${why} You are still ${me.user}.`));
  byId("user").textContent = me.is_operator ? `${me.user} · operator` : me.user;
  for (const part of document.querySelectorAll(".signed-in")) part.hidden = false;
  document.querySelector(`nav a[href="/${section}"]`)?.setAttribute("aria-current", "page");
  setTimeout(poll, 2000, 2000, checkSession);
  await (await page).show(main, me, jobId);
  main.dataset.ready ??= "page";
}

wireHeader();
start();
