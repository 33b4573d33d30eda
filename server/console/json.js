// JSON handled as text. Parsing would round large numbers, and reorder or drop an object's fields.

const JSON_TOKEN = /"[^"\\]*(?:\\.[^"\\]*)*"|[{}[\],:]|[^\s"{}[\],:]+/g;

const opens = (token) => token === "{" || token === "[";
const closes = (token) => token === "}" || token === "]";
const separates = (token) => token === "," || token === ":";

// Returns the text of each element of a list. For an object, names and values alternate.
// It makes no tokens, since an answer may have tens of megabytes.
function elementsOf(text) {
  const elements = [];
  let [depth, start, quoted] = [0, 0, false];
  for (let place = 0; place < text.length; place++) {
    const character = text[place];
    if (character === '"') quoted = !quoted;
    else if (quoted) place += character === "\\" ? 1 : 0;
    else if (opens(character)) start = ++depth === 1 ? place + 1 : start;
    else if (closes(character) ? depth-- === 1 : depth === 1 && separates(character)) {
      elements.push(text.slice(start, place).trim());
      start = place + 1;
    }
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

// Returns the user's text exactly as typed, once it is known to be one JSON value.
function checkedJson(text, what) {
  try {
    JSON.parse(text);
  } catch (failure) {
    throw new Refused(`${what} must be JSON, so text needs its quotes. ${failure.message}.`);
  }
  return text;
}
