"use strict";
// Building the page. Strings only ever become text nodes and attributes, never markup.

const byId = (id) => document.getElementById(id);

function filled(node, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) {
    if (typeof value === "function") node.addEventListener(name, value);
    // The policy forbids the attribute, and allows the object.
    else if (name === "style") Object.assign(node.style, value);
    else if (value !== undefined) node.setAttribute(name, value);
  }
  node.append(...children.flat(Infinity).filter((child) => child || child === 0));
  return node;
}

// A tag may carry classes, as in "span.badge.good".
function make(namespace, selector, attributes, children) {
  const [tag, ...classes] = selector.split(".").filter(Boolean);
  const node = document.createElementNS(namespace, tag);
  if (classes.length) node.classList.add(...classes);
  return filled(node, attributes, children);
}

const html = (selector, attributes = {}, ...children) =>
  make("http://www.w3.org/1999/xhtml", selector, attributes, children);
const svg = (selector, attributes = {}, ...children) =>
  make("http://www.w3.org/2000/svg", selector, attributes, children);

const cell = (...children) => html("td", {}, children);
const numberCell = (...children) => html("td.number", {}, children);
const badge = (text, tone = "") => html(`span.badge.${tone}`, {}, text);
const nothing = (text) => html("p.nothing", {}, text);

// A heading in a list of its own, as in ["Age"], stands over numbers.
function table(headings, rows) {
  const heads = headings.map((text) => html(Array.isArray(text) ? "th.number" : "th", {}, text));
  return html(
    "table",
    {},
    html("thead", {}, html("tr", {}, heads)),
    html(
      "tbody",
      {},
      rows.map((cells) => html("tr", {}, cells)),
    ),
  );
}

function fill(id, ...children) {
  byId(id).replaceChildren();
  filled(byId(id), {}, children);
}

// For what is polled. It leaves alone a click or a selection under way, and keeps the focus.
function refresh(id, ...children) {
  const [container, selection] = [byId(id), getSelection()];
  if (container.matches(":active")) return;
  if (!selection.isCollapsed && container.contains(selection.anchorNode)) return;
  const fresh = filled(container.cloneNode(), {}, children);
  if (fresh.isEqualNode(container)) return;
  const focused = container.contains(document.activeElement) && document.activeElement.id;
  container.replaceChildren(...fresh.childNodes);
  if (focused) byId(focused)?.focus({ preventScroll: true });
}

function say(id, text) {
  if (byId(id).textContent !== text) byId(id).textContent = text;
  byId(id).hidden = !text;
}

// Runs the work, and shows its failure, if any, in that notice.
async function reporting(id, work) {
  try {
    await work();
    say(id, "");
  } catch (failure) {
    say(id, failure.message);
    if (!(failure instanceof Refused)) throw failure;
  }
}

function onSubmit(id, handler) {
  byId(id).addEventListener("submit", (event) => {
    event.preventDefault();
    handler(event);
  });
}

const rounded = (number) =>
  number.toLocaleString("en", { maximumFractionDigits: number < 1 ? 2 : number < 100 ? 1 : 0 });
const counted = (count, noun) => `${count.toLocaleString("en")} ${noun}${count === 1 ? "" : "s"}`;
const clipped = (text, most) => (text.length > most ? `${text.slice(0, most)}…` : text);

function duration(seconds) {
  if (seconds < 1) return `${rounded(seconds * 1000)} ms`;
  if (seconds < 120) return `${rounded(seconds)} s`;
  return seconds < 7200 ? `${Math.round(seconds / 60)} min` : `${rounded(seconds / 3600)} h`;
}

const BYTE_UNITS = { GB: 1e9, MB: 1e6, kB: 1e3, B: 1 };

function size(bytes) {
  const [unit, scale] = Object.entries(BYTE_UNITS).find(([, s]) => bytes >= s) ?? ["B", 1];
  return `${rounded(bytes / scale)} ${unit}`;
}
