// The SQL editor: running a statement, and pointing to its error.

const COMMENTS = /^(?:\s|--.*|\/\*[^]*?\*\/)*/;
const EXPLAIN_WORDS = /^EXPLAIN(?:\s+(?:ANALYZE|QUERY\s+PLAN))?\b/i;
const READING_VERBS = ["SELECT", "VALUES", "EXPLAIN", "PRAGMA"];
const STORED_PRAGMA = /(?:user_version|application_id)\W*[=(]/i;
const CONTEXT_CHARACTERS = 60;

// The name by which the running statement can be cancelled.
let runningId = null;
// The page is one connection. The counters are BigInts, since a rowid has 64 bits.
const connection = { settings: {}, rowid: 0n, changes: 0n, total: 0n };

const verbOf = (sql) => sql.replace(COMMENTS, "").match(/^\w*/)[0].toUpperCase();

// Returns the statement under `explain`. That has a line to itself, and any EXPLAIN that the user
// typed becomes spaces, so every word keeps its column and moves down by exactly one line.
function explained(sql, explain) {
  const [comments] = sql.match(COMMENTS);
  const blanked = (words) => words.replace(/\S/g, " ");
  return `${explain}\n${comments}${sql.slice(comments.length).replace(EXPLAIN_WORDS, blanked)}`;
}

// Keeps what an answer has changed of the connection, and returns the answer.
function takeIn(answer, verb) {
  if (verb !== "PRAGMA") delete connection.settings.defer_foreign_keys;
  Object.assign(connection.settings, JSON.parse(answer.settings ?? "{}"));
  if (answer.total_changes) {
    if (answer.last_insert_id !== "null") connection.rowid = BigInt(answer.last_insert_id);
    connection.changes = BigInt(answer.changes);
    connection.total += BigInt(answer.total_changes);
  }
  return answer;
}

async function send({ sql: typed, parameters = "", strategy }, explain) {
  const sql = explain ? explained(typed, explain) : typed;
  const { settings, rowid, changes, total } = connection;
  const counters = `{"last_insert_rowid":${rowid},"changes":${changes},"total_changes":${total}}`;
  const fields = JSON.stringify({ sql, id: runningId, strategy: strategy || undefined, settings });
  const params = parameters.trim() && `,"params":${checkedJson(parameters, "The parameters")}`;
  const body = `${fields.slice(0, -1)},"counters":${counters}${params}}`;
  const writes = !READING_VERBS.includes(verbOf(sql)) || STORED_PRAGMA.test(sql);
  try {
    return takeIn(fieldsOf(await call("v1/sql", { body, writes })), verbOf(sql));
  } catch (failure) {
    const { line, column } = failure;
    const place = { line: line - (explain ? 1 : 0), column };
    if (failure.code === "sql_error" && typed.split("\n")[place.line - 1] !== undefined) {
      const message = failure.message.replace(
        ` (line ${line}, column ${column})`,
        ` (line ${place.line}, column ${column})`,
      );
      Object.assign(failure, { place, message });
    }
    throw failure;
  }
}

// Runs a statement and shows what came of it. One that has a `source` is not from the editor.
async function runStatement(statement, { explain, source }) {
  const note = (...outcome) => source || remember(statement, ...outcome);
  runningId = randomId();
  for (const id of ["result", "plan", "sql-error"]) say(id, "");
  byId("stop").hidden = false;
  let answer;
  try {
    const [began, verb] = [performance.now(), verbOf(statement.sql)];
    answer = await send(statement, explain);
    if (answer.plan) {
      note("explained");
      return drawPlan(JSON.parse(answer.plan));
    }
    note(drawResult(answer, (performance.now() - began) / 1000, source));
    byId("result").scrollIntoView({ block: "nearest" });
    if (["CREATE", "DROP", "ALTER"].includes(verb)) await listTables();
    if (!source && ["SELECT", "WITH"].includes(verb) && answer.changes === "0") {
      drawPlan(JSON.parse((await send(statement, "EXPLAIN QUERY PLAN")).plan));
    }
  } catch (failure) {
    if (!answer) note(clipped(failure.message, CELL_CHARACTERS), true);
    showSqlError(failure, statement.sql, answer && "The statement ran, but its plan is missing. ");
    if (!(failure instanceof Refused)) throw failure;
  } finally {
    runningId = null;
    byId("stop").hidden = true;
  }
}

function showSqlError({ message, place }, sql, preface) {
  fill("sql-error", preface, message, place && pointTo(place, sql));
  byId("sql-error").hidden = false;
}

// Puts the editor's caret at an error, and returns its line with the word there marked.
function pointTo({ line, column }, sql) {
  const lines = sql.split("\n");
  // A column counts code points, and an offset UTF-16 units.
  const before = [...lines[line - 1]].slice(0, column - 1).join("");
  const [, word, after] = lines[line - 1].slice(before.length).match(/^([\p{L}\d_.]+|.?)(.*)/su);
  if (byId("statement").value === sql) {
    const offset = [...lines.slice(0, line - 1), before].join("\n").length;
    byId("statement").setSelectionRange(offset, offset);
  }
  const lead =
    before.length > CONTEXT_CHARACTERS ? `…${before.slice(-CONTEXT_CHARACTERS)}` : before;
  const marked = html("mark", {}, clipped(word, CONTEXT_CHARACTERS) || " ");
  return html("pre", {}, lead, marked, clipped(after, CONTEXT_CHARACTERS));
}

function startSql() {
  onSubmit("query", ({ submitter }) => {
    if (runningId) return;
    once("query", () => runStatement(typedStatement(), { explain: submitter?.value }));
  });
  byId("statement").addEventListener("keydown", (event) => {
    if (submits(event)) byId("query").requestSubmit();
  });
  byId("stop").addEventListener("click", () => {
    post("v1/sql/cancel", { id: runningId }).catch(showSqlError);
  });
}
