// JSON handled as text. Parsing would round large numbers, and reorder or drop an object's fields.

const JSON_TOKEN = /"[^"\\]*(?:\\.[^"\\]*)*"|[{}[\],:]|[^\s"{}[\],:]+/g;

const opens = (token) => token === "{" || token === "[";
const closes = (token) => token === "}" || token === "]";

// The text of each element of a list. For an object, names and values alternate.
function elementsOf(text) {
  const elements = [];
  let [depth, start] = [0, 0];
  for (const { 0: token, index } of text.matchAll(JSON_TOKEN)) {
    if (depth === 1 && (token === "," || token === ":" || closes(token))) {
      elements.push(text.slice(start, index).trim());
      start = index + 1;
    }
    if (opens(token) && ++depth === 1) start = index + 1;
    if (closes(token)) depth--;
  }
  return elements.filter(Boolean);
}

function fieldsOf(text) {
  const [elements, fields] = [elementsOf(text), {}];
  for (let place = 0; place < elements.length; place += 2) {
    fields[JSON.parse(elements[place])] = elements[place + 1];
  }
  return fields;
}

function indented(text) {
  let [shown, depth, last] = ["", 0, ""];
  for (const [token] of text.matchAll(JSON_TOKEN)) {
    if (closes(token)) depth--;
    if (last === "," || opens(last) !== closes(token)) shown += `\n${"  ".repeat(depth)}`;
    shown += token === ":" ? ": " : token;
    if (opens(token)) depth++;
    last = token;
  }
  return shown;
}

// An object of `fields`, and of one more whose value is the user's JSON exactly as typed.
function withTyped(fields, name, text, what) {
  try {
    JSON.parse(text);
  } catch (failure) {
    throw new Refused(`${what} must be JSON, so text needs its quotes. ${failure.message}.`);
  }
  return `${JSON.stringify(fields).slice(0, -1)},"${name}":${text}}`;
}
