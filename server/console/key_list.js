// The list of keys. It keeps a preview of each value, and the editor reads a key afresh.

const PAGE_KEYS = 50;
const PREVIEW_CHARACTERS = 120;
// A longer key is shortened to its two ends, and the places where it parts from its neighbours.
const WHOLE_KEY_CHARACTERS = 80;
const KEPT_CHARACTERS = 14;

// `next` is the last key that was listed, if more follow it.
const listing = { request: 0, prefix: "", rows: [], next: null };

// Returns an item of an answer, with its value as text and its deadline by the page's own clock.
function entryOf(text) {
  const { key, value, version, ttl } = fieldsOf(text);
  const deadline = Number(ttl) ? performance.now() / 1000 + Number(ttl) : null;
  return { key: JSON.parse(key), value, version, deadline };
}

const previewOf = (entry) => ({ ...entry, value: clipped(entry.value, PREVIEW_CHARACTERS) });

// Lists the keys that follow `start` after those that are shown, or else in place of them.
// A scan's own cursor would show old values, and stop working once its snapshot was collected.
function listKeys({ prefix = listing.prefix, start = "", limit = PAGE_KEYS }) {
  const request = ++listing.request;
  return reporting("keys-error", async () => {
    const page = fieldsOf(await call(withQuery("v1/kv", { prefix, start, limit })));
    // A slow answer must not replace a later one.
    if (request !== listing.request) return;
    const rows = elementsOf(page.items).map(entryOf).map(previewOf);
    listing.prefix = prefix;
    listing.rows = start ? [...listing.rows, ...rows.filter((row) => row.key !== start)] : rows;
    listing.next = JSON.parse(page.cursor) && rows.at(-1).key;
    drawKeys();
  });
}

// Lists as many keys again, so that the list keeps its place.
const relistKeys = (more = 0) =>
  listKeys({ limit: Math.max(PAGE_KEYS, listing.rows.length + more) });

function revisitKeys() {
  relistKeys();
  if (editor.key !== null) reporting("entry-error", () => readKey(editor.key));
}

// Brings one row up to date with a later read, which found no entry if the key is gone.
function noteInList(key, entry) {
  const place = listing.rows.findIndex((row) => row.key === key);
  if (place >= 0) listing.rows.splice(place, 1, ...(entry ? [previewOf(entry)] : []));
}

function drawKeys() {
  const { rows, next } = listing;
  refresh("key-rows", rows.map(keyRow));
  byId("more-keys").hidden = !next;
  say("keys-count", `${next ? "The first " : ""}${counted(rows.length, "key")}`);
}

function keyRow({ key, value, deadline }, place, rows) {
  const neighbours = [rows[place - 1], rows[place + 1]].flatMap((row) => row?.key ?? []);
  const name = html("button.plain", { title: key }, keyLabel(key, neighbours));
  return html(
    `tr.${key === editor.key ? "picked" : ""}`,
    { "data-key": key, click: () => openKey(key) },
    cell(name, drafts.has(key) && badge("edited", "warning")),
    html("td.muted", {}, deadline && timeLeft("span.badge", deadline), value),
  );
}

// Returns a key as it is, or in JSON's quotes if some of it could not be seen otherwise.
const legible = (key) => (/\p{Cc}|^\s|\s$/u.test(key) ? JSON.stringify(key) : key);

// Returns a key short enough for a list, and different from each of these others.
function keyLabel(key, others) {
  const characters = [...legible(key)];
  if (characters.length <= WHOLE_KEY_CHARACTERS) return legible(key);
  const partings = others.map((other) => {
    const theirs = [...legible(other)];
    return characters.findIndex((character, place) => character !== theirs[place]);
  });
  const anchors = [0, characters.length - 1, ...partings];
  const kept = (place) => anchors.some((anchor) => Math.abs(place - anchor) < KEPT_CHARACTERS);
  return characters
    .map((each, place) => (kept(place) ? each : kept(place - 1) ? "…" : ""))
    .join("");
}

// Returns an element that counts down to a deadline.
const timeLeft = (selector, deadline) =>
  html(selector, { "data-deadline": deadline }, timeUntil(deadline));

function timeUntil(deadline) {
  const seconds = deadline - performance.now() / 1000;
  return seconds > 0 ? `${duration(Math.ceil(seconds))} left` : "expired";
}

function countDown() {
  for (const { dataset, firstChild } of document.querySelectorAll("[data-deadline]")) {
    patched(firstChild, new Text(timeUntil(Number(dataset.deadline))));
  }
}

function startKeyList() {
  onSubmit("key-search", async () => {
    await listKeys({ prefix: byId("prefix").value });
    byId("key-scroller").scrollTop = 0;
  });
  byId("more-keys").addEventListener("click", () => {
    // The page begins with a key that is shown already.
    listKeys({ start: listing.next, limit: PAGE_KEYS + 1 });
  });
  poll(countDown);
}
