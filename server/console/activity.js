// Open transactions, the wait-for graph, and recent deadlocks.

const STATE_TONES = { waiting: "warning", running: "good", committing: "good", idle: "quiet" };
const GRAPH = { waits: 30, blockers: 4 };
const PIXELS = { boxHeight: 46, rowHeight: 62, gap: 210, characterWidth: 7.4 };
const SHOWN_CYCLE = 8;

const modeOf = (wait) => (wait.exclusive ? "exclusive" : "shared");
const idCell = (...ids) => html("td.code", {}, ids.join(" "));

async function updateActivity() {
  if (byId("activity-view").hidden) return;
  await reporting("activity-error", async () => drawActivity(await report("v1/activity")));
}

async function cancelTransaction(id) {
  if (!confirm(`Roll back ${id}? Its client gets an error.`)) return;
  const { cancelled } = await post("v1/activity/cancel", { id });
  if (!cancelled) throw new Refused(`${id} is already committing, so it is left to finish.`);
  await updateActivity();
}

function drawActivity({ transactions, waits, deadlocks, index_builds, unreachable, unlisted }) {
  const gaps = [
    unreachable.length && `No answer from ${unreachable.join(", ")}.`,
    unlisted && `Not listed: ${counted(unlisted, "younger row")}.`,
  ];
  say("left-out", gaps.filter(Boolean).join(" "));
  const listing = (id, rows, headings, otherwise) =>
    refresh(id, rows.length ? stackingTable(headings, rows) : nothing(otherwise));
  listing(
    "transactions",
    transactions.map(transactionRow),
    ["Id", "Kind", "State", ["Age"], "Statement", ""],
    "No transaction is open.",
  );
  listing(
    "waits",
    waits.map(waitRow),
    ["Waiter", "Held by", "At", ["Waited"], "Wants"],
    "Nobody is waiting for a lock.",
  );
  listing(
    "index-builds",
    index_builds.map(buildRow),
    ["Node", "Table", "Progress"],
    "No replica is building an index.",
  );
  listing(
    "deadlocks",
    deadlocks.map(deadlockRow),
    ["When", "Rolled back", "Cycle"],
    "There has been no deadlock.",
  );
  refresh("wait-graph", waits.length > 0 && waitGraph(waits.slice(0, GRAPH.waits), transactions));
}

function stateOf({ state, idle_seconds }) {
  return state === "idle" ? `idle ${duration(idle_seconds)}` : state;
}

function progressOf({ phase, rows, total }) {
  if (total) return `${phase}, ${rows.toLocaleString("en")} of ${counted(total, "row")}`;
  return rows ? `${phase}, ${counted(rows, "row")}` : phase;
}

function transactionRow(each) {
  const click = () => reporting("cancel-error", () => cancelTransaction(each.id));
  const kind = each.interactive ? "transaction" : "statement";
  // One that is itself waiting only passes the delay on.
  const tone = !each.blocking ? "" : each.state === "waiting" ? "warning" : "bad";
  return html(
    `tr.${tone && "blocker"}.${tone}`,
    { "data-key": each.id },
    idCell(each.id),
    cell(each.read_only ? `read-only ${kind}` : kind),
    cell(
      badge(stateOf(each), STATE_TONES[each.state]),
      tone && badge(`blocks ${counted(each.blocking, "other")}`, tone),
      each.progress && html("div", {}, progressOf(each.progress)),
    ),
    numberCell(duration(each.seconds)),
    html("td.code.wide", {}, each.statement),
    cell(each.state !== "committing" && button("danger", "Cancel", click)),
  );
}

function waitRow(wait) {
  const holders = wait.holders.slice(0, GRAPH.blockers);
  const others = wait.holders.length - holders.length;
  return html(
    "tr",
    { "data-key": `${wait.transaction} ${wait.node}` },
    idCell(wait.transaction),
    holders.length ? idCell(...holders, others ? `+${others}` : "") : cell("an earlier waiter"),
    cell(wait.node),
    numberCell(duration(wait.seconds)),
    html("td.wide", {}, wait.lock, " ", badge(modeOf(wait))),
  );
}

function buildRow({ node, table, progress }) {
  return html("tr", {}, cell(node), html("td.code", {}, table), cell(progressOf(progress)));
}

function deadlockRow({ seconds_ago, victim, cycle }) {
  const step = (wait, place) =>
    html(
      "div",
      {},
      html("span.code", {}, wait.transaction),
      ` wanted ${wait.lock} from `,
      html("span.code", {}, cycle[(place + 1) % cycle.length].transaction),
    );
  const rest = cycle.length > SHOWN_CYCLE && `and ${cycle.length - SHOWN_CYCLE} more`;
  return html(
    "tr",
    { "data-key": victim },
    cell(`${duration(Math.ceil(seconds_ago))} ago`),
    cell(html("span.badge.bad.code", {}, victim)),
    html("td.wide", {}, cycle.slice(0, SHOWN_CYCLE).map(step), rest),
  );
}

// Those who wait for nobody stand on the left, and each waiter to the right of its blockers.
function placed(blockersOf) {
  const [places, heights] = [new Map(), []];
  const place = (id, path) => {
    if (places.has(id) || path.includes(id)) return places.get(id);
    const blockers = (blockersOf.get(id) ?? []).flatMap(
      (other) => place(other, [...path, id]) ?? [],
    );
    const column = Math.max(-1, ...blockers.map((other) => other.column)) + 1;
    const row = Math.max(heights[column] ?? 0, blockers[0]?.row ?? 0);
    heights[column] = row + 1;
    return places.set(id, { column, row }).get(id);
  };
  for (const id of blockersOf.keys()) place(id, []);
  return places;
}

function waitGraph(waits, transactions) {
  const { boxHeight, rowHeight, gap, characterWidth } = PIXELS;
  const blockers = (wait) =>
    (wait.holders.length ? wait.holders : wait.behind).slice(0, GRAPH.blockers);
  const blockersOf = new Map(waits.map((wait) => [wait.transaction, blockers(wait)]));
  const places = placed(blockersOf);
  const boxWidth = 24 + characterWidth * Math.max(15, ...[...places.keys()].map((id) => id.length));
  const x = (id) => 2 + places.get(id).column * (boxWidth + gap);
  const y = (id) => 2 + places.get(id).row * rowHeight;

  const arrows = waits.map((wait) => {
    const [x1, y1] = [x(wait.transaction), y(wait.transaction) + boxHeight / 2];
    const curves = blockers(wait).map((blocker) => {
      const [x2, y2] = [x(blocker) + boxWidth, y(blocker) + boxHeight / 2];
      return [
        svg("path.arrow", {
          d: `M${x1},${y1} H${x2 + 44} C${x2 + 20},${y1} ${x2 + 32},${y2} ${x2 + 8},${y2}`,
        }),
        svg("path.arrowhead", { d: `M${x2 + 1},${y2} l9,-4.5 v9 z` }),
      ];
    });
    const label = { x: x1 - 8, y: y1 - 7, "text-anchor": "end" };
    return [curves, svg("text", label, clipped(wait.lock, 28), svg("title", {}, wait.lock))];
  });
  const boxes = [...places.keys()].map((id) => {
    const known = transactions.find((each) => each.id === id);
    return svg(
      `g.${blockersOf.has(id) ? "waiter" : "holder"}`,
      { "data-key": id, transform: `translate(${x(id)},${y(id)})` },
      svg("rect", { width: boxWidth, height: boxHeight, rx: 8 }),
      svg("text.code", { x: 12, y: 19 }, id),
      svg("text", { x: 12, y: 36 }, known ? stateOf(known) : "a single request"),
    );
  });
  const ids = [...places.keys()];
  const frame = {
    width: Math.max(...ids.map(x)) + boxWidth + 2,
    height: Math.max(...ids.map(y)) + rowHeight,
  };
  return svg(
    "svg.graph",
    { ...frame, role: "img", "aria-label": "The wait-for graph" },
    arrows,
    boxes,
  );
}
