// A statement's rows. They are drawn a page at a time and long values are cut short, since laying
// out megabytes of text would freeze the tab.

const PAGE_ROWS = 200;
const PAGE_CELLS = 4000;
const CELL_CHARACTERS = 200;
const OPENED_CHARACTERS = 20_000;

const bytesOf = (base64) => Uint8Array.from(atob(base64), (byte) => byte.charCodeAt(0));

// Returns the start of a blob's literal, which is longer than `most` characters if there is more.
function blobLiteral(base64, most) {
  const hex = (byte) => byte.toString(16).padStart(2, "0");
  return `x'${Array.from(bytesOf(base64.slice(0, 4 * most)), hex).join("")}'`;
}

function valueCell(json) {
  if (json === "null") return html("td.null", {}, "NULL");
  if (json[0] !== '"' && json[0] !== "{") return numberCell(json);
  const value = JSON.parse(json);
  if (value.$real) return numberCell(value.$real);
  const isText = typeof value === "string";
  const start = (most) => (isText ? value : blobLiteral(value.$base64, most));
  const shown = clipped(start(CELL_CHARACTERS), CELL_CHARACTERS);
  const open = () => {
    const contents = new Blob([isText ? value : bytesOf(value.$base64)]);
    const [title, name] = [`A value of ${size(contents.size)}`, isText ? "value.txt" : "value.bin"];
    showWhole(start(OPENED_CHARACTERS), title, name, contents);
  };
  const more = shown !== start(CELL_CHARACTERS) && button("link", "open", open);
  return html(`td.text.${isText ? "" : "muted"}`, {}, shown, more);
}

// Shows a text in a dialog, from which all of it can be downloaded.
function showWhole(text, title, fileName, contents = text) {
  const [dialog, shown] = [byId("whole-cell"), clipped(text, OPENED_CHARACTERS)];
  fill(
    "whole-cell",
    html("h2", {}, title, shown !== text && html("span.legend", {}, "Only its start is shown.")),
    html("pre", {}, shown),
    html(
      "div.bar.foot",
      {},
      button("primary", "Close", () => dialog.close()),
      button("", "Download", () => download(fileName, contents)),
    ),
  );
  dialog.showModal();
}

// Draws an answer, and returns its summary. `source` names what it is, if not the editor's result.
function drawResult(answer, seconds, source) {
  const [columns, rows] = [JSON.parse(answer.columns), elementsOf(answer.rows)];
  const changes = Number(answer.changes);
  const summary =
    [columns.length && counted(rows.length, "row"), changes && `${counted(changes, "row")} changed`]
      .filter(Boolean)
      .join(", ") || "Done, 0 rows changed";
  const facts = [duration(seconds), `${size(JSON.parse(answer.stats).bytes_moved)} moved`];
  fill(
    "result",
    html("h2", {}, summary, source, html("span.legend", {}, facts.join(" · "))),
    columns.length > 0 && pagedTable(columns, rows),
  );
  byId("result").hidden = false;
  return summary;
}

function pagedTable(columns, rows) {
  const pageRows = Math.min(PAGE_ROWS, Math.ceil(PAGE_CELLS / columns.length));
  const pageAt = (first) =>
    rows
      .slice(first, first + pageRows)
      .map((row) => html("tr", {}, elementsOf(row).map(valueCell)));
  const page = pageAt(0);
  const heading = (name, place) => {
    const text = clipped(name, CELL_CHARACTERS);
    return page.some((row) => row.cells[place].matches(".number")) ? [text] : text;
  };
  const drawn = table(columns.map(heading), page);
  const [[body], count] = [drawn.tBodies, html("span.muted")];
  const more = button("last", "Show more", () => {
    body.append(...pageAt(body.rows.length));
    recount();
  });
  const foot = html("div.bar.foot", {}, count, more);
  const recount = () => {
    count.textContent = `The first ${counted(body.rows.length, "row")}`;
    foot.hidden = body.rows.length === rows.length;
  };
  recount();
  return [html("div.scrolls.rows", { tabindex: 0 }, drawn), foot];
}
