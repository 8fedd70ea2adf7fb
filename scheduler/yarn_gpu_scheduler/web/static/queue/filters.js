// The fields that narrow the lists of jobs.

import { fromUrl } from "../common/address.js";
import { call, poll } from "../common/api.js";
import { h, patch } from "../common/dom.js";
import { words } from "../common/format.js";
import { ENDS, choice } from "../common/parts.js";

const TYPING_MS = 200;

/** `filter` gets the values that the reader has changed. */
export function filters(me, filter) {
  let typing;
  const field = (key, placeholder) =>
    h("input", {
      type: "search",
      name: key,
      value: fromUrl(key),
      placeholder,
      "aria-label": placeholder,
      autocomplete: "off",
      spellcheck: "false",
      oninput() {
        clearTimeout(typing);
        const typed = () => fields.map((each) => [each.name, each.value.trim()]);
        typing = setTimeout(() => filter(Object.fromEntries(typed())), TYPING_MS);
      },
    });
  const fields = [
    field("text", "Part of a name, or an id"),
    ...(me.is_operator ? [field("owner", "Owner")] : []),
  ];
  const queues = h("span");
  function drawQueues(names) {
    const options = [...new Set([...names, fromUrl("queue")])]
      .filter(Boolean)
      .map((name) => [name, name]);
    patch(
      queues,
      choice("Queue", [["", "All queues"], ...options], fromUrl("queue"), (queue) =>
        filter({ queue }),
      ),
    );
  }
  drawQueues([]);
  poll(60000, async () =>
    drawQueues((await call("ListQueues", { page_size: 1 })).queues.map(({ name }) => name)),
  );
  const states = [
    ["", "All states"],
    ["PENDING", "Waiting"],
    ...["RUNNING", "SUSPENDED", ...ENDS].map((state) => [state, words(state)]),
  ];
  return h(
    ".filters",
    { role: "search" },
    fields,
    queues,
    choice("State", states, fromUrl("state"), (state) => filter({ state })),
  );
}
