// The editor of one key. It writes only over the version that the user's edits began from, and
// keeps those edits until they are saved or discarded.

// A browser takes seconds to lay out megabytes of text, so of a longer value it shows the start.
const EDITABLE_CHARACTERS = 100_000;
const EXCERPT_CHARACTERS = 5000;
const ABSENT = { value: "", version: "0", deadline: null };

// `key` is null for a new one. `stored` is its latest entry, and null until that has been read.
const editor = { request: 0, key: null, stored: ABSENT, location: null };
// The unsaved edits of each key, and of a new one under null, as {text, version}.
const drafts = new Map();
let newKeyName = "";

const keyPath = (key, options) => withQuery("v1/kv/", { key, ...options });
const editedText = () => drafts.get(editor.key)?.text ?? editor.stored?.text ?? "";
const editedVersion = () => (drafts.get(editor.key) ?? editor.stored).version;

function laidOut(value) {
  const text = value.length > EDITABLE_CHARACTERS ? value : indented(value);
  return text.length > EDITABLE_CHARACTERS ? value : text;
}

async function openKey(key) {
  editor.request++;
  Object.assign(editor, { key, stored: key === null ? ABSENT : null, location: null });
  say("entry-done", "");
  say("entry-error", "");
  drawEditor();
  drawKeys();
  byId("entry").scrollIntoView({ block: "nearest" });
  if (key !== null) await reporting("entry-error", () => readKey(key));
}

async function readKey(key) {
  const request = key === editor.key ? ++editor.request : null;
  const [entry, location] = await Promise.all([
    call(keyPath(key)).then(entryOf, (failure) => {
      if (failure.code !== "not_found") throw failure;
    }),
    report(withQuery("v1/locate", { key })),
  ]);
  noteInList(key, entry);
  drawKeys();
  if (request !== editor.request) return;
  Object.assign(editor, {
    location,
    stored: entry ? { ...entry, text: laidOut(entry.value) } : ABSENT,
  });
  drawEditor();
}

function edit(text) {
  const [{ key, stored }, wasEdited] = [editor, drafts.has(editor.key)];
  if (text === (stored.text ?? "")) drafts.delete(key);
  else drafts.set(key, { text, version: editedVersion() });
  say("entry-done", "");
  drawEditor();
  if (wasEdited !== drafts.has(key)) drawKeys();
}

function drawEditor() {
  const [{ key, stored }, text] = [editor, editedText()];
  const isLarge = text.length > EDITABLE_CHARACTERS;
  const show = (id, value, readOnly) => {
    // To set the same text again would move the caret, and forget what can be undone.
    if (byId(id).value !== value) byId(id).value = value;
    byId(id).readOnly = readOnly;
  };
  show("key", key === null ? newKeyName : legible(key), key !== null);
  show("value", isLarge ? clipped(text, EXCERPT_CHARACTERS) : text, isLarge || !stored);
  byId("large-value").hidden = !isLarge;
  refresh(
    "large-value",
    isLarge &&
      `This is the start of a value of ${sizeOfText(text)}, which is too long to edit here. `,
    "Download it and load the edited file, or ",
    button("link", "type another value", () => edit("")),
    ".",
  );
  byId("save-key").disabled = byId("upload-value").disabled = !stored;
  byId("download-value").disabled = !text;
  byId("discard").hidden = !stored || !drafts.has(key);
  byId("delete-key").hidden = !stored || stored === ABSENT;
  drawFacts();
  drawConflict();
  drawDrafts();
}

function drawFacts() {
  const { stored, location } = editor;
  const fact = (name, ...text) => [html("dt", {}, name), html("dd", {}, text)];
  if (!location) return refresh("entry-facts");
  const { deadline, version } = stored;
  const written = new Date(Number(version) / 1000).toLocaleString();
  refresh(
    "entry-facts",
    fact("Deadline", deadline ? [timeLeft("span", deadline), ". Save keeps it."] : "None"),
    fact("Version", stored === ABSENT ? "None: there is no such key." : `${version} (${written})`),
    fact("Shard", `${location.shard}, on ${location.replicas.join(", ")}`),
  );
}

function drawConflict() {
  const [{ key, stored }, draft] = [editor, drafts.get(editor.key)];
  byId("conflict").hidden = !(draft && stored && draft.version !== stored.version);
  if (byId("conflict").hidden) return;
  const overwrite = () =>
    write(() => {
      drafts.set(key, { text: editedText(), version: stored.version });
      return saveKey();
    });
  const cause =
    draft.version === ABSENT.version ? "exists already" : "has changed since you opened it";
  refresh(
    "conflict",
    stored === ABSENT
      ? "The key has been deleted, or has expired, since you opened it. Your edits are not saved."
      : [
          `The key ${cause}, so your edits are not saved. It now holds:`,
          html("pre", {}, clipped(stored.text, EXCERPT_CHARACTERS)),
        ],
    html(
      "div.foot",
      {},
      button(
        "acts",
        stored === ABSENT ? "Create it again, with no deadline" : "Overwrite it",
        overwrite,
      ),
    ),
  );
}

// Lists the other keys that have unsaved edits, which the list of keys may not be showing.
function drawDrafts() {
  const others = [...drafts.keys()].filter((key) => key !== editor.key);
  const names = others.filter((key) => key !== null);
  const chip = (key) =>
    button("chip", key === null ? "a new key" : keyLabel(key, names), () => openKey(key));
  byId("drafts").hidden = !others.length;
  refresh("drafts", html("span.muted", {}, "Unsaved edits to"), others.map(chip));
}

const write = (work) =>
  once("entry", () => {
    say("entry-done", "");
    return reporting("entry-error", work);
  });

// Returns the key's new version, or null if somebody else has written the key first.
async function writeOver(key, version, options, request) {
  try {
    const path = keyPath(key, { if_version: version, ...options });
    return fieldsOf(await call(path, { ...request, writes: true })).version;
  } catch (failure) {
    if (failure.code !== "check_failed") throw failure;
    return null;
  }
}

async function saveKey() {
  const [opened, text] = [editor.key, checkedJson(editedText(), "The value")];
  const [key, put] = [opened ?? newKeyName, { method: "PUT", body: text }];
  if (opened === null && drafts.has(key)) {
    throw new Refused("That key has unsaved edits of its own. Save or discard those first.");
  }
  const isNew = editedVersion() === ABSENT.version;
  const version = await writeOver(key, editedVersion(), { keep_ttl: true }, put);
  // Meanwhile the user may have typed more, or opened another key.
  const draft = drafts.get(opened);
  drafts.delete(opened);
  if (draft && !(version && draft.text === text)) {
    drafts.set(key, { text: draft.text, version: version ?? draft.version });
  }
  if (opened === null) newKeyName = "";
  if (editor.key === opened) editor.key = key;
  if (editor.key === key && version) editor.stored = { ...editor.stored, text, version };
  drawEditor();
  try {
    await Promise.all([readKey(key), isNew && relistKeys(1)]);
  } finally {
    if (version && editor.key === key) say("entry-done", "Saved.");
  }
  if (!version && !(draft && editor.key === key)) throw overtaken(key, "saved");
}

async function deleteKey() {
  const { key, stored } = editor;
  if (!confirm(`Delete the key ${keyLabel(key, [])}?`)) return;
  if (!(await writeOver(key, stored.version, {}, { method: "DELETE" }))) {
    await readKey(key);
    throw overtaken(key, "deleted");
  }
  drafts.delete(key);
  noteInList(key, null);
  await openKey(editor.key === key ? null : editor.key);
  say("entry-done", "Deleted.");
}

const overtaken = (key, verb) =>
  new Refused(
    `The key ${keyLabel(key, [])} has changed since you opened it, so it was not ${verb}.`,
  );

async function loadFile(file) {
  const [{ key }, bytes] = [editor, await file.arrayBuffer()];
  let text;
  try {
    text = new TextDecoder("utf-8", { fatal: true }).decode(bytes);
  } catch {
    throw new Refused(`${file.name} is not in UTF-8.`);
  }
  if (key === editor.key) edit(text);
}

// Takes a long text past the text area, which would lay all of it out.
function pasteValue(event) {
  const { value, selectionStart, selectionEnd, readOnly } = byId("value");
  const pasted = event.clipboardData.getData("text/plain");
  if (readOnly || pasted.length <= EDITABLE_CHARACTERS) return;
  event.preventDefault();
  edit(value.slice(0, selectionStart) + pasted + value.slice(selectionEnd));
}

function startKeyEditor() {
  const on = (id, kind, handler) => byId(id).addEventListener(kind, handler);
  onSubmit("entry", () => editor.stored && write(saveKey));
  on("entry", "keydown", (event) => submits(event) && byId("entry").requestSubmit());
  on("key", "input", () => (newKeyName = byId("key").value));
  on("key", "keydown", (event) => {
    if (event.key !== "Enter" || event.isComposing) return;
    event.preventDefault();
    byId("value").focus();
  });
  on("value", "input", () => edit(byId("value").value));
  on("value", "paste", pasteValue);
  on("discard", "click", () => edit(editor.stored.text ?? ""));
  on("delete-key", "click", () => write(deleteKey));
  on("download-value", "click", () => download("value.json", editedText()));
  on("upload-value", "click", () => byId("value-file").click());
  on("value-file", "change", async ({ target }) => {
    await reporting("entry-error", () => loadFile(target.files[0]));
    target.value = "";
  });
  on("new-key", "click", () => {
    if (!drafts.has(null)) newKeyName = listing.prefix;
    openKey(null);
    byId("key").focus();
  });
  addEventListener("beforeunload", (event) => drafts.size && event.preventDefault());
  drawEditor();
}
