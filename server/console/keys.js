// The key browser. It writes through /v1/atomic, since a browser would tidy a key such as "a/../b"
// out of a path, and it writes only over the version that it showed.

const PAGE_KEYS = 50;
const PREVIEW_CHARACTERS = 160;

const browsing = { search: 0, prefix: "", cursor: null, entry: null };

function entryOf(text) {
  const { key, value, version } = fieldsOf(text);
  return { key: JSON.parse(key), value, version: Number(version) };
}

function listKeys(more = false) {
  const search = ++browsing.search;
  if (!more) browsing.prefix = byId("prefix").value;
  const options = {
    prefix: browsing.prefix,
    limit: PAGE_KEYS,
    cursor: more ? browsing.cursor : "",
  };
  return reporting("keys-error", async () => {
    const page = fieldsOf(await call(`v1/kv?${new URLSearchParams(options)}`));
    // A slow answer must not replace a later one.
    if (search !== browsing.search) return;
    const body = byId("key-list").tBodies[0];
    if (!more) body.replaceChildren();
    body.append(...elementsOf(page.items).map(entryOf).map(keyRow));
    browsing.cursor = JSON.parse(page.cursor);
    byId("more-keys").hidden = !browsing.cursor;
    const count = counted(body.rows.length, "key");
    say("keys-count", browsing.cursor ? `The first ${count}` : count);
  });
}

function keyRow(entry) {
  const row = html(
    `tr.${entry.key === browsing.entry?.key ? "picked" : ""}`,
    { click: () => showEntry(entry, row) },
    cell(html("button.plain", {}, clipped(entry.key, PREVIEW_CHARACTERS))),
    html("td.muted", {}, clipped(entry.value, PREVIEW_CHARACTERS)),
  );
  return row;
}

// Without an entry, the form is for a new key.
async function showEntry(entry, row) {
  browsing.entry = entry;
  document.querySelector("#key-list .picked")?.classList.remove("picked");
  row?.classList.add("picked");
  Object.assign(byId("key"), { value: entry?.key ?? browsing.prefix, readOnly: entry !== null });
  byId("value").value = entry ? indented(entry.value) : "";
  byId("delete-key").hidden = !entry;
  say("entry-done", "");
  fill("entry-facts");
  await reporting("entry-error", async () => {
    if (!entry) return;
    const { shard, replicas } = await report(
      `v1/locate?${new URLSearchParams({ key: entry.key })}`,
    );
    const facts = {
      Version: `${entry.version} (${new Date(entry.version / 1000).toLocaleString()})`,
      Shard: `${shard}, on ${replicas.join(", ")}`,
    };
    const fact = ([name, text]) => [html("dt", {}, name), html("dd", {}, text)];
    if (browsing.entry === entry) fill("entry-facts", Object.entries(facts).map(fact));
  });
}

async function writeKey(key, version, operation) {
  const check = JSON.stringify({ op: "check", key, version });
  say("entry-done", "");
  try {
    return JSON.parse(await call("v1/atomic", `{"ops":[${check},${operation}]}`)).version;
  } catch (failure) {
    if (failure.code !== "check_failed") throw failure;
    listKeys();
    const cause = version ? "has changed since it was listed" : "exists already";
    throw new Refused(`The key ${cause}, so nothing was written. Pick it from the list.`);
  }
}

async function saveKey() {
  // An input drops line breaks, so an existing key is not read back from it.
  const { key, version } = browsing.entry ?? { key: byId("key").value, version: 0 };
  const value = byId("value").value;
  const put = withTyped({ op: "put", key }, "value", value, "The value");
  await showEntry({ key, value, version: await writeKey(key, version, put) });
  await listKeys();
  say("entry-done", "Saved.");
}

async function deleteKey() {
  const { key, version } = browsing.entry;
  if (!confirm(`Delete the key ${JSON.stringify(clipped(key, PREVIEW_CHARACTERS))}?`)) return;
  await writeKey(key, version, JSON.stringify({ op: "delete", key }));
  await showEntry(null);
  await listKeys();
  say("entry-done", "Deleted.");
}

function startKeys() {
  onSubmit("key-search", () => listKeys());
  onSubmit("entry", () => reporting("entry-error", saveKey));
  byId("delete-key").addEventListener("click", () => reporting("entry-error", deleteKey));
  byId("more-keys").addEventListener("click", () => listKeys(true));
  byId("new-key").addEventListener("click", () => showEntry(null).then(() => byId("key").focus()));
}
