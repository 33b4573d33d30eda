// The browser of tables and views, with their columns and indexes. It never touches the editor.

const TABLES_SQL = `SELECT name, type, sql FROM quorlite_schema
  WHERE type IN ('table', 'view') ORDER BY name COLLATE NOCASE`;
const COLUMNS_SQL = `SELECT name, type, "notnull", dflt_value, pk, hidden,
    (SELECT group_concat("table", ', ') FROM pragma_foreign_key_list(?1) WHERE "from" = c.name)
  FROM pragma_table_xinfo(?1) c ORDER BY cid`;
const INDEXES_SQL = `SELECT l.name, "unique", origin, partial,
    (SELECT group_concat(coalesce(name, 'an expression') || iif("desc", ' DESC', ''), ', ')
      FROM pragma_index_xinfo(l.name) WHERE key),
    (SELECT sql FROM quorlite_schema WHERE name = l.name)
  FROM pragma_index_list(?1) l ORDER BY origin <> 'pk', l.name`;
const PREVIEW_ROWS = 100;

// `opened` has each unfolded table's {columns, indexes} or {error}, and {} while it is being read.
const schema = { tables: [], opened: new Map() };

const rowsOf = async (sql, ...params) => (await post("v1/sql", { sql, params })).rows;

function listTables() {
  return reporting("tables-error", async () => {
    schema.tables = await rowsOf(TABLES_SQL);
    const names = new Set(schema.tables.map(([name]) => name));
    for (const name of schema.opened.keys()) if (!names.has(name)) schema.opened.delete(name);
    drawTables();
    await Promise.all([...schema.opened.keys()].map(describeTable));
  });
}

async function describeTable(name) {
  let details;
  try {
    const [columns, indexes] = await Promise.all([
      rowsOf(COLUMNS_SQL, name),
      rowsOf(INDEXES_SQL, name),
    ]);
    details = { columns, indexes };
  } catch (failure) {
    if (!(failure instanceof Refused)) throw failure;
    details = { error: failure.message };
  }
  if (schema.opened.has(name)) schema.opened.set(name, details);
  drawTables();
}

function toggleTable(name) {
  if (!schema.opened.delete(name)) {
    schema.opened.set(name, {});
    describeTable(name);
  }
  drawTables();
}

function drawTables() {
  const wanted = byId("table-filter").value.toLowerCase();
  const tables = schema.tables.filter(([name]) => name.toLowerCase().includes(wanted));
  refresh("tables", tables.length ? tables.map(tableEntry) : nothing("No table has such a name."));
}

function tableEntry([name, kind, definition]) {
  const details = schema.opened.get(name);
  const sql = `SELECT * FROM "${name.replaceAll('"', '""')}" LIMIT ${PREVIEW_ROWS}`;
  const preview = () => runningId || runStatement({ sql }, { source: ` of ${name}` });
  const showDefinition = () => {
    const text = [definition, ...details.indexes.flatMap((index) => index.at(-1) ?? [])].join(
      ";\n",
    );
    showWhole(`${text};`, `The definition of ${name}`, "definition.sql");
  };
  return html(
    "div.table",
    { "data-key": name },
    html(
      "div.bar",
      {},
      button("plain.folds", name, () => toggleTable(name), { "aria-expanded": Boolean(details) }),
      kind === "view" && badge("view"),
      button("link", "rows", preview, { "aria-label": `Rows of ${name}` }),
    ),
    details?.error && html("p.notice.bad", {}, details.error),
    details?.columns && [
      html("ul.columns", {}, details.columns.map(columnEntry)),
      details.indexes.length > 0 && html("ul.indexes", {}, details.indexes.map(indexEntry)),
      html("p", {}, button("link", "Definition", showDefinition)),
    ],
  );
}

function schemaEntry(name, type, notes) {
  return html(
    "li",
    {},
    html("span.code", {}, name),
    html("span.code.muted", {}, type),
    notes.some(Boolean) && html("small", {}, notes.filter(Boolean).join(", ")),
  );
}

function columnEntry([name, type, notNull, initial, placeInKey, generated, parents]) {
  return schemaEntry(name, type, [
    placeInKey && "primary key",
    notNull && !placeInKey && "not null",
    generated && "generated",
    initial !== null && `default ${clipped(initial, CELL_CHARACTERS)}`,
    parents && `references ${parents}`,
  ]);
}

// An index that comes of a constraint has a name that the user never gave.
function indexEntry([name, unique, origin, partial, terms]) {
  const kind = origin === "pk" ? "primary key" : unique ? "unique" : "index";
  if (origin !== "c") return schemaEntry(terms, kind, []);
  return schemaEntry(name, kind, [`on ${terms}`, partial && "partial"]);
}

function startSchema() {
  byId("table-filter").addEventListener("input", drawTables);
}
