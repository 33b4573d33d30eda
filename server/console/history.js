// The statements that this tab has run, and the one in its editor. Both outlast a reload. Neither
// outlasts the tab, since a statement may hold private values.

const HISTORY_ITEM = "quorlite-history";
const EDITOR_ITEM = "quorlite-statement";
const HISTORY_ENTRIES = 100;
// A longer statement lasts only until a reload, so that all of them fit in a browser's storage.
const STORED_CHARACTERS = 20_000;
const STATEMENT_FIELDS = { sql: "statement", parameters: "parameters", strategy: "strategy" };

// The latest is first. Each is {statement, outcome, failed, at}.
let pastStatements = JSON.parse(sessionStorage.getItem(HISTORY_ITEM)) ?? [];

const isStorable = ({ sql, parameters }) => sql.length + parameters.length <= STORED_CHARACTERS;
const areAlike = (one, other) => one.sql === other.sql && one.parameters === other.parameters;

function typedStatement() {
  const fields = Object.entries(STATEMENT_FIELDS);
  return Object.fromEntries(fields.map(([field, id]) => [field, byId(id).value]));
}

function typeStatement(statement) {
  for (const [field, id] of Object.entries(STATEMENT_FIELDS)) byId(id).value = statement[field];
  storeTyped();
}

function storeTyped() {
  const typed = typedStatement();
  sessionStorage.setItem(EDITOR_ITEM, JSON.stringify(isStorable(typed) ? typed : null));
}

function setHistory(entries) {
  pastStatements = entries.slice(0, HISTORY_ENTRIES);
  const stored = pastStatements.filter((entry) => isStorable(entry.statement));
  sessionStorage.setItem(HISTORY_ITEM, JSON.stringify(stored));
  byId("clear-history").hidden = !entries.length;
  const none = nothing("What you run in this tab is listed here.");
  refresh("history", entries.length ? pastStatements.map(historyEntry) : none);
}

function remember(statement, outcome, failed = false) {
  const others = pastStatements.filter((entry) => !areAlike(entry.statement, statement));
  setHistory([{ statement, outcome, failed, at: Date.now() }, ...others]);
}

// Puts a statement in the editor. What was typed there goes into the history, and is not lost.
function recall(statement) {
  const typed = typedStatement();
  const isKept = pastStatements.some((entry) => areAlike(entry.statement, typed));
  if (typed.sql.trim() && !isKept) remember(typed, "not run");
  typeStatement(statement);
  byId("statement").focus();
}

function historyEntry({ statement, outcome, failed, at }) {
  const time = new Date(at).toLocaleTimeString([], { timeStyle: "short" });
  const parameters = statement.parameters && ` · ${clipped(statement.parameters, 40)}`;
  const text = [
    html("span.code", {}, clipped(statement.sql.trim(), CELL_CHARACTERS)),
    html(`small.${failed ? "bad" : ""}`, {}, `${time} · ${outcome}`, parameters),
  ];
  // The list moves under the pointer, so a double click's second half would pick another entry.
  const pick = ({ detail }) => detail > 1 || recall(statement);
  return button("plain.past", text, pick, { "data-key": at });
}

function startHistory() {
  const typed = JSON.parse(sessionStorage.getItem(EDITOR_ITEM));
  if (typed) typeStatement(typed);
  setHistory(pastStatements);
  byId("query").addEventListener("input", storeTyped);
  byId("clear-history").addEventListener("click", () => setHistory([]));
  addEventListener(
    "beforeunload",
    (event) => isStorable(typedStatement()) || event.preventDefault(),
  );
}
