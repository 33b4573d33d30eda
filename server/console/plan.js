// A plan drawn from the lines of EXPLAIN, as query/explain.py writes them.

const SIZE = String.raw`[\d,.]+ [kMG]?B`;
const ROWS = String.raw`[\d,]+ rows?`;
const BRANCH = /^((?:[│ ]  )*[├└]─ )?(.*)$/s;
// A title quotes the user's SQL, so the figures are matched from the end of the line.
const STEP = new RegExp(
  String.raw`^(?<title>.*), on (?<nodes>[\w.-]+(?:, [\w.-]+)*) ` +
    String.raw`\(estimated (?<expectedRows>${ROWS}), (?<expected>${SIZE})` +
    String.raw`(?:; actual (?<rows>${ROWS}), (?<moved>${SIZE}), (?<time>[\d,.]+ ms))?\)$`,
  "s",
);
const ROOT = /^(?<title>.*?) on (?<node>\S+)(?: \(actual (?<totals>.*)\))?$/;
const CHOICE = new RegExp(
  String.raw`^(?:chosen: )?(?<name>[^:,]+)[:,] estimated (?<moved>${SIZE}) moved, cost (?<cost>\S+)$`,
);

function bytesIn(text) {
  const [number, unit] = text.replaceAll(",", "").split(" ");
  return number * BYTE_UNITS[unit];
}

function treesOf(lines) {
  const path = [{ branches: [] }];
  for (const line of lines) {
    const [, indent = "", text] = line.match(BRANCH);
    const tree = { text, branches: [] };
    path.length = indent.length / 3 + 1;
    path.at(-1).branches.push(tree);
    path.push(tree);
  }
  return path[0].branches;
}

function bar(text, most) {
  const width = `${(100 * bytesIn(text)) / (most || 1)}%`;
  return html("span.meter", {}, html("span", { style: { width } }));
}

function drawSteps(trees, most) {
  const items = trees.map(({ text, branches }) => {
    const step = text.match(STEP)?.groups;
    const detail = step?.moved
      ? `${step.rows} in ${step.time}; estimated ${step.expectedRows}, ${step.expected}`
      : `about ${step?.expectedRows}`;
    const moved = step?.moved ?? step?.expected;
    const figures = step && [
      html(
        "div.detail",
        {},
        step.nodes.split(", ").map((node) => badge(node)),
        detail,
      ),
      html("div.moved", {}, bar(moved, most), html("b", {}, moved)),
    ];
    const box = html("div.step", {}, html("div.code", {}, step?.title ?? text), figures);
    return html("li", {}, box, drawSteps(branches, most));
  });
  return items.length > 0 && html("ul.steps", {}, items);
}

function drawChoices(chosen, rejected) {
  const choices = [chosen, ...rejected.branches].flatMap(
    ({ text }) => text.match(CHOICE)?.groups ?? [],
  );
  const most = Math.max(...choices.map(({ moved }) => bytesIn(moved)));
  const rows = choices.map(({ name, moved, cost }, place) => [
    cell(place ? name : [html("b", {}, name), " ", badge("chosen", "good")]),
    html("td.wide", {}, bar(moved, most)),
    numberCell(moved),
    numberCell(cost),
  ]);
  return html("div.choices", {}, table(["Strategy", "", ["Would move"], ["Cost"]], rows));
}

function drawPlan(lines) {
  const [root, chosen, rejected] = treesOf(lines);
  const { title, node, totals } = root.text.match(ROOT).groups;
  const steps = lines.flatMap((line) => line.match(STEP)?.groups ?? []);
  const most = Math.max(0, ...steps.map((step) => bytesIn(step.moved ?? step.expected)));
  const top = html(
    "div.step.root",
    {},
    html("b", {}, title),
    html("div.detail", {}, badge(node), totals),
  );
  const legend = totals ? "bytes moved, as measured" : "bytes moved, as estimated";
  fill(
    "plan",
    html("h2", {}, "Plan", html("span.legend", {}, steps.length > 0 && legend)),
    html(
      "div.plan",
      {},
      html("div", {}, top, drawSteps(root.branches, most)),
      rejected && drawChoices(chosen, rejected),
    ),
  );
  byId("plan").hidden = false;
}
