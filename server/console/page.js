"use strict";
// Building the page. Strings only ever become text nodes and attributes, never markup.

const DOUBLE_CLICK_MILLISECONDS = 500;

const restingForms = new Set();

const byId = (id) => document.getElementById(id);

function filled(node, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) {
    if (name === "click") node.onclick = value;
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

const button = (selector, text, click, attributes = {}) =>
  html(`button.${selector}`, { type: "button", click, ...attributes }, text);

// Returns a table. A heading in a list of its own, as in ["Age"], stands over numbers.
// A row is a list of cells, or a `tr`.
function table(headings, rows) {
  const heads = headings.map((text) => html(Array.isArray(text) ? "th.number" : "th", {}, text));
  const lines = rows.map((row) => (Array.isArray(row) ? html("tr", {}, row) : row));
  return html("table", {}, html("thead", {}, html("tr", {}, heads)), html("tbody", {}, lines));
}

// Returns a table whose rows become blocks in a narrow window, where each cell bears its heading.
function stackingTable(headings, rows) {
  const made = table(headings, rows);
  made.classList.add("stacks");
  for (const each of made.querySelectorAll("td")) each.dataset.heading = headings[each.cellIndex];
  return made;
}

function fill(id, ...children) {
  byId(id).replaceChildren();
  filled(byId(id), {}, children);
}

// Gives an element these children by changing only what differs. A selection, the focus, a scroll
// position and a click under way all belong to nodes, and last as long as those do.
function refresh(id, ...children) {
  patchChildren(byId(id), html("div", {}, children));
}

// Nodes are paired in order, by their tags and any `data-key`.
function patchChildren(parent, model) {
  const identity = (node) => `${node.nodeName} ${node.dataset?.key ?? ""}`;
  const spare = Map.groupBy([...parent.childNodes].reverse(), identity);
  const wanted = [...model.childNodes].map((fresh) => {
    const shown = spare.get(identity(fresh))?.pop();
    return shown ? patched(shown, fresh) : fresh;
  });
  for (const node of [...spare.values()].flat()) node.remove();
  let next = parent.firstChild;
  for (const node of wanted) {
    if (node === next) next = next.nextSibling;
    else parent.insertBefore(node, next);
  }
}

function patched(shown, fresh) {
  if (shown instanceof Text) {
    if (shown.data !== fresh.data) shown.data = fresh.data;
    return shown;
  }
  for (const name of shown.getAttributeNames()) {
    if (!fresh.hasAttribute(name)) shown.removeAttribute(name);
  }
  for (const { name, value } of fresh.attributes) {
    if (shown.getAttribute(name) !== value) shown.setAttribute(name, value);
  }
  shown.onclick = fresh.onclick;
  patchChildren(shown, fresh);
  return shown;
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

// Runs a form's work, unless some is under way. A node answers faster than a finger clicks twice,
// so the form's `.acts` buttons then rest until a double click is over, or something is typed.
async function once(id, work) {
  const form = byId(id);
  if (form.ariaBusy || restingForms.has(form)) return;
  const mark = () => {
    const blocked = form.ariaBusy || restingForms.has(form);
    for (const each of form.querySelectorAll(".acts")) each.ariaDisabled = blocked ? "true" : null;
  };
  const wake = () => {
    clearTimeout(timer);
    restingForms.delete(form);
    mark();
  };
  const timer = setTimeout(wake, DOUBLE_CLICK_MILLISECONDS);
  form.oninput = wake;
  form.ariaBusy = "true";
  restingForms.add(form);
  mark();
  try {
    await work();
  } finally {
    form.ariaBusy = null;
    mark();
  }
}

// Drops the repeats of a key that is held down, and of a double click however slow.
function ignoreRepeats() {
  const drop = (event) => {
    event.preventDefault();
    event.stopPropagation();
  };
  const clicked = (event) => event.detail > 1 && event.target.closest(".acts") && drop(event);
  const pressed = (event) => {
    const types = event.target.matches("textarea") && !submits(event);
    if (event.repeat && event.key === "Enter" && !types) drop(event);
  };
  addEventListener("click", clicked, { capture: true });
  addEventListener("keydown", pressed, { capture: true });
}

const submits = (event) => event.key === "Enter" && (event.ctrlKey || event.metaKey);

function download(name, bytes) {
  const href = URL.createObjectURL(new Blob([bytes], { type: "application/octet-stream" }));
  html("a", { href, download: name }).click();
  URL.revokeObjectURL(href);
}

const rounded = (number) =>
  number.toLocaleString("en", { maximumFractionDigits: number < 1 ? 2 : number < 100 ? 1 : 0 });
const counted = (count, noun) => `${count.toLocaleString("en")} ${noun}${count === 1 ? "" : "s"}`;

// Returns the start of a text. It is a copy, since a slice would keep all the rest in memory.
function clipped(text, most) {
  const characters = [...text.slice(0, 2 * most + 1)];
  return characters.slice(0, most).join("") + (characters.length > most ? "…" : "");
}

function duration(seconds) {
  if (seconds < 1) return `${rounded(seconds * 1000)} ms`;
  if (seconds < 120) return `${rounded(seconds)} s`;
  if (seconds < 7200) return `${Math.round(seconds / 60)} min`;
  return seconds < 172800 ? `${rounded(seconds / 3600)} h` : `${rounded(seconds / 86400)} days`;
}

const BYTE_UNITS = { GB: 1e9, MB: 1e6, kB: 1e3, B: 1 };

function size(bytes) {
  const [unit, scale] = Object.entries(BYTE_UNITS).find(([, s]) => bytes >= s) ?? ["B", 1];
  return `${rounded(bytes / scale)} ${unit}`;
}

const sizeOfText = (text) => size(new Blob([text]).size);
