// A plan, drawn from the `plan` in the answer to an EXPLAIN. protocol/answers/plan.py has its shape.

// A title quotes the statement's conditions, which may be very long.
const TITLE_CHARACTERS = 400;

const rowCount = ({ rows }) => counted(Math.round(rows), "row");
const movedBy = (step) => (step.actual ?? step.estimated)?.bytes_moved ?? 0;

function bar(amount, most) {
  const width = `${(100 * amount) / (most || 1)}%`;
  return html("span.meter", {}, html("span", { style: { width } }));
}

function stepBox(title, detail, bytes, most) {
  return html(
    "div.step",
    {},
    html("div.code", {}, clipped(title, TITLE_CHARACTERS)),
    detail && html("div.detail", {}, detail),
    detail && html("div.moved", {}, bar(bytes, most), html("b", {}, size(bytes))),
  );
}

function figuresOf({ nodes, estimated, actual }) {
  const expected = `estimated ${rowCount(estimated)}, ${size(estimated.bytes_moved)}`;
  return [
    nodes.map((node) => badge(node)),
    actual
      ? `${rowCount(actual)} in ${duration(actual.seconds)}; ${expected}`
      : `about ${rowCount(estimated)}`,
  ];
}

function drawRounds(rounds, most) {
  return rounds.map((each, place) => {
    const [first, last] = [place + 1, place + each.count];
    const name = first === last ? `round ${first}` : `rounds ${first} to ${last}`;
    const whole = each.fetched_whole.map((label) => `, the rest of ${label}`).join("");
    const detail = `${counted(each.keys, "key")}${whole}: ${rowCount(each)}`;
    const title = each.recursive ? name : "joined to the result";
    return html("li", {}, stepBox(title, detail, each.bytes_moved, most));
  });
}

function drawSteps({ steps, inputs }) {
  const [most, shown] = [Math.max(0, ...steps.map(movedBy)), new Set()];
  const list = (items) => items.length > 0 && html("ul.steps", {}, items);
  const item = (place) => {
    const step = steps[place];
    if (shown.has(place)) return html("li", {}, stepBox(`${step.title} (as above)`));
    shown.add(place);
    return html(
      "li",
      {},
      stepBox(step.title, step.estimated && figuresOf(step), movedBy(step), most),
      list([...step.inputs.map(item), ...drawRounds(step.rounds, most)]),
    );
  };
  return list(inputs.map(item));
}

// Compares the strategies by cost, and says why any that costs no more was rejected.
function drawChoices(name, { estimated, rejected }) {
  const others = rejected.filter((each) => each.estimated);
  const unfit = rejected.filter((each) => !each.estimated).map((each) => each.strategy);
  const cheap = others.filter(
    (each) => Math.round(each.estimated.cost) <= Math.round(estimated.cost),
  );
  const most = Math.max(estimated.cost, ...others.map((each) => each.estimated.cost));
  const row = (label, { bytes_moved, cost }) => [
    html("td.wraps", {}, label),
    numberCell(size(bytes_moved)),
    numberCell(rounded(Math.round(cost))),
    html("td.wide", {}, bar(cost, most)),
  ];
  const rows = [
    row([html("b", {}, name), " ", badge("chosen", "good")], estimated),
    ...others.map((each) => row(each.strategy, each.estimated)),
  ];
  return html(
    "div.choices.scrolls",
    {},
    table(["Strategy", ["Would move"], ["Cost"], ""], rows),
    ...cheap.map((each) =>
      html("p.reason", {}, html("b", {}, each.strategy), ` was rejected because ${each.reason}.`),
    ),
    unfit.length > 0 && html("p.muted", {}, `Not applicable: ${unfit.join(", ")}`),
  );
}

function drawPlan(plan) {
  const { actual, estimated, strategies } = plan;
  const name = strategies.join(" + ");
  const totals =
    actual &&
    `${rowCount(actual)} in ${duration(actual.seconds)}, ${size(actual.bytes_moved)} moved in all`;
  const root = html(
    "div.step.root",
    {},
    html("b", {}, plan.title),
    html("div.detail", {}, badge(plan.node), totals),
  );
  const legend = estimated && `bytes moved, as ${actual ? "measured" : "estimated"}`;
  fill(
    "plan",
    html("h2", {}, name ? `Plan: ${name}` : "Plan", html("span.legend", {}, legend)),
    html(
      "div.plan",
      {},
      html("div.scrolls", {}, root, drawSteps(plan)),
      plan.rejected.length > 0 && drawChoices(name || "no join", plan),
    ),
  );
  byId("plan").hidden = false;
}
