// The SQL editor and its results.

const SHOWN_ROWS = 1000;
const SHOWN_CHARACTERS = 2000;
const COMMENTS = /^(?:\s|--.*|\/\*[^]*?\*\/)*/;

// The name by which the running statement can be cancelled.
let runningId = null;

async function send(sql, id) {
  const fields = { sql, id, strategy: byId("strategy").value || undefined };
  const typed = byId("parameters").value.trim();
  const body = typed
    ? withTyped(fields, "params", typed, "The parameters")
    : JSON.stringify(fields);
  return fieldsOf(await call("v1/sql", body));
}

const linesOf = (answer) => JSON.parse(answer.rows).flat();

async function runStatement(prefix) {
  if (runningId) return;
  const sql = prefix + byId("statement").value;
  const verb = sql.replace(COMMENTS, "").match(/^\w*/)[0].toUpperCase();
  runningId = crypto.getRandomValues(new Uint32Array(4)).join("-");
  byId("result").hidden = byId("plan").hidden = true;
  byId("stop").hidden = false;
  say("sql-error", "");
  try {
    const began = performance.now();
    const answer = await send(sql, runningId);
    if (verb === "EXPLAIN") return drawPlan(linesOf(answer));
    drawResult(answer, (performance.now() - began) / 1000);
    if (["CREATE", "DROP", "ALTER"].includes(verb)) await listTables();
    if (["SELECT", "WITH"].includes(verb) && answer.changes === "0") {
      drawPlan(linesOf(await send(`EXPLAIN ${sql}`, runningId)));
    }
  } finally {
    runningId = null;
    byId("stop").hidden = true;
  }
}

function valueCell(text) {
  if (text === "null") return html("td.null", {}, "NULL");
  if (text[0] === '"') return html("td.text", {}, clipped(JSON.parse(text), SHOWN_CHARACTERS));
  if (text[0] !== "{") return numberCell(text);
  const { $base64, $real } = JSON.parse(text);
  if ($real) return numberCell($real);
  const hex = (byte) => byte.charCodeAt(0).toString(16).padStart(2, "0");
  const digits = [...atob($base64).slice(0, SHOWN_CHARACTERS)].map(hex).join("");
  return html("td.text.muted", {}, clipped(`x'${digits}'`, SHOWN_CHARACTERS));
}

function drawResult(answer, seconds) {
  const [columns, stats] = [JSON.parse(answer.columns), JSON.parse(answer.stats)];
  const rows = elementsOf(answer.rows);
  const shown = rows.slice(0, SHOWN_ROWS).map((row) => elementsOf(row).map(valueCell));
  const isNumeric = (place) => shown.some((cells) => cells[place].matches(".number"));
  const headings = columns.map((name, place) => (isNumeric(place) ? [name] : name));
  const changed = `${counted(Number(answer.changes), "row")} changed`;
  const facts = [
    rows.length > SHOWN_ROWS && `the first ${rounded(SHOWN_ROWS)} are shown`,
    duration(seconds),
    `${size(stats.bytes_moved)} moved`,
    ...stats.strategies,
  ];
  const legend = html("span.legend", {}, facts.filter(Boolean).join(" · "));
  fill(
    "result",
    html("h2", {}, columns.length ? counted(rows.length, "row") : changed, legend),
    columns.length > 0 && html("div.scrolls.rows", { tabindex: 0 }, table(headings, shown)),
  );
  byId("result").hidden = false;
}

async function listTables() {
  const sql = "SELECT name FROM sqlite_master WHERE type IN ('table', 'view') ORDER BY name";
  const names = JSON.parse(await call("v1/sql", JSON.stringify({ sql }))).rows.flat();
  const open = (name) => {
    byId("statement").value = `SELECT * FROM "${name.replaceAll('"', '""')}" LIMIT 100`;
    byId("parameters").value = "";
    byId("query").requestSubmit();
  };
  const chip = (name) => html("button.chip", { type: "button", click: () => open(name) }, name);
  fill("tables", html("span.muted", {}, "Tables"), names.map(chip));
}

function startSql() {
  onSubmit("query", ({ submitter }) => {
    reporting("sql-error", () => runStatement(submitter?.value ?? ""));
  });
  byId("statement").addEventListener("keydown", (event) => {
    if (event.key === "Enter" && (event.ctrlKey || event.metaKey)) byId("query").requestSubmit();
  });
  byId("stop").addEventListener("click", () => {
    call(`v1/sql/${runningId}/cancel`, "{}").catch((failure) => say("sql-error", failure.message));
  });
}
