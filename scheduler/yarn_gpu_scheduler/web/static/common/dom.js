// Builds and updates elements. Text only ever becomes a text node, so nobody's text is markup.

const SVG_TAGS = new Set(["svg", "path"]);
const HANDLERS = ["onclick", "onchange"];
// Once the reader has changed one of these, its attribute no longer sets it.
const STATES = ["checked", "selected"];

export function h(selector, ...children) {
  const [tag, ...classes] = selector.split(".");
  const element = SVG_TAGS.has(tag)
    ? document.createElementNS("http://www.w3.org/2000/svg", tag)
    : document.createElement(tag || "div");
  const attributes = children[0]?.constructor === Object ? children.shift() : {};
  for (const [name, value] of Object.entries(attributes)) {
    if (value == null || value === false) continue;
    if (name === "class") classes.push(value);
    else if (name === "key" || name.startsWith("on")) element[name] = value;
    else set(element, name, value === true ? "" : value);
  }
  if (classes.length) element.setAttribute("class", classes.join(" "));
  element.append(...present(children));
  return element;
}

function set(element, name, value) {
  // The content security policy refuses a style attribute, but not this.
  if (name === "style") element.style.cssText = value;
  else element.setAttribute(name, value);
}

function present(children) {
  return children.flat(Infinity).filter((child) => child || child === 0);
}

/** For `patch`: `build` runs only if `data` differs from last time's. */
export function memo(key, data, build) {
  return { key, signature: JSON.stringify(data), build };
}

/** Gives `parent` these children, but keeps the elements it can, and so focus and selection. */
export function patch(parent, ...children) {
  const keyed = new Map();
  const plain = [];
  for (const old of parent.childNodes) old.key ? keyed.set(old.key, old) : plain.push(old);
  let next = 0;
  const kept = present(children).map((child) => {
    const old = child.key ? keyed.get(child.key) : plain[next++];
    keyed.delete(child.key);
    if (!child.build) return morph(old, child instanceof Node ? child : new Text(child));
    if (old?.signature === child.signature) return old;
    return Object.assign(morph(old, child.build()), { key: child.key, signature: child.signature });
  });
  const staying = new Set(kept);
  for (const old of [...parent.childNodes]) if (!staying.has(old)) old.remove();
  let cursor = parent.firstChild;
  for (const node of kept) {
    if (node === cursor) cursor = cursor.nextSibling;
    else parent.insertBefore(node, cursor);
  }
}

function morph(old, fresh) {
  if (old === fresh || old?.nodeName !== fresh.nodeName) return fresh;
  if (fresh instanceof Text) {
    if (old.data !== fresh.data) old.data = fresh.data;
    return old;
  }
  for (const name of old.getAttributeNames()) {
    // Whether details are open is the reader's choice.
    if (!fresh.hasAttribute(name) && name !== "open") old.removeAttribute(name);
  }
  for (const { name, value } of fresh.attributes) {
    if (old.getAttribute(name) !== value) set(old, name, value);
  }
  for (const name of [...HANDLERS, ...STATES])
    if (old[name] !== fresh[name]) old[name] = fresh[name];
  patch(old, ...fresh.childNodes);
  return old;
}
