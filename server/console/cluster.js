// The cluster's health, traffic, nodes and shards.

// The routes that count as traffic. The console's own polling does not.
const KINDS = {
  reads: /^GET \/v1\/kv/,
  writes: /^(PUT|DELETE) \/v1\/kv/,
  "transactions and SQL": /^POST \/v1\/(atomic|txns|sql)/,
};
// One second's percentile jumps about, so the headline figures cover several.
const HEADLINE_SAMPLES = 5;

const traffic = { bounds: [], before: null, samples: [] };
let clusterStatus = null;

// What happened between two readings. A node whose counts fell has restarted, and is left out.
function sampleBetween(before, after) {
  const sample = {
    at: after.at,
    seconds: 0,
    kinds: Object.keys(KINDS).map(() => 0),
    buckets: Array(traffic.bounds.length + 1).fill(0),
    nodes: new Map(),
    errors: 0,
  };
  for (const [name, now] of after.nodes) {
    const then = before.nodes.get(name);
    const fell = ([route, counts]) => counts.some((n, b) => n > (now.requests[route]?.[b] ?? 0));
    if (!then || Object.entries(then.requests).some(fell)) continue;
    // By the node's clock, since a busy page gets to an answer late.
    sample.seconds = Math.max(sample.seconds, now.clock_seconds - then.clock_seconds);
    let served = 0;
    for (const [route, counts] of Object.entries(now.requests)) {
      const kind = Object.values(KINDS).findIndex((pattern) => pattern.test(route));
      for (const [bucket, count] of kind < 0 ? [] : counts.entries()) {
        const more = count - (then.requests[route]?.[bucket] ?? 0);
        sample.kinds[kind] += more;
        sample.buckets[bucket] += more;
        served += more;
      }
    }
    sample.nodes.set(name, served);
    for (const [code, count] of Object.entries(now.errors)) {
      if (code !== "not_found") sample.errors += Math.max(0, count - (then.errors[code] ?? 0));
    }
  }
  return sample;
}

// Interpolated within its bucket, as Prometheus does.
function percentile(buckets, share) {
  let rank = share * buckets.reduce((total, count) => total + count, 0);
  for (const [bucket, count] of buckets.entries()) {
    if (count && rank <= count) {
      const low = traffic.bounds[bucket - 1] ?? 0;
      return low + ((traffic.bounds[bucket] ?? low) - low) * (rank / count);
    }
    rank -= count;
  }
  return null;
}

function recentTotal(countIn) {
  return traffic.samples.slice(-HEADLINE_SAMPLES).reduce((sum, each) => sum + countIn(each), 0);
}

function recentRate(countIn) {
  const seconds = recentTotal((sample) => sample.seconds);
  return seconds ? rounded(recentTotal(countIn) / seconds) : "–";
}

async function updateTraffic() {
  try {
    const { bounds_seconds, nodes } = await report("v1/traffic");
    const reading = { at: performance.now() / 1000, nodes: new Map(Object.entries(nodes)) };
    traffic.bounds = bounds_seconds;
    const sample = traffic.before && sampleBetween(traffic.before, reading);
    if (sample?.seconds) traffic.samples.push(sample);
    traffic.samples = traffic.samples.filter(({ at }) => reading.at - at < WINDOWS_SECONDS.at(-1));
    traffic.before = reading;
  } catch (failure) {
    // The status says why a node cannot answer.
    if (!(failure instanceof Refused)) throw failure;
  }
  drawTraffic();
}

function drawTraffic() {
  const series = (valuesOf) => traffic.samples.map((s) => ({ at: s.at, values: valuesOf(s) }));
  const rates = series(({ kinds, seconds }) => kinds.map((count) => count / seconds));
  const latencies = series(({ buckets }) => [0.5, 0.99].map((p) => percentile(buckets, p)));
  const [kinds, percentiles] = [Object.keys(KINDS), ["median", "99th percentile"]];
  drawChart("throughput", kinds, rates, { label: rounded, scaleOf: linear, stacked: true });
  drawChart("latency", percentiles, latencies, { label: duration, scaleOf: logarithmic });

  const buckets = [...traffic.bounds, null].map((_, b) => recentTotal((s) => s.buckets[b]));
  const latency = (share) => (buckets.some(Boolean) ? duration(percentile(buckets, share)) : "–");
  const figures = {
    "requests a second": recentRate(({ kinds }) => kinds.reduce((sum, count) => sum + count)),
    "median latency": latency(0.5),
    "99th percentile": latency(0.99),
    "errors a second": recentRate(({ errors }) => errors),
    "nodes that may be lost": clusterStatus?.can_commit ? clusterStatus.can_lose : "–",
  };
  const figure = ([name, value]) => html("div.card", {}, html("b", {}, value), name);
  refresh("figures", Object.entries(figures).map(figure));
}

async function updateStatus() {
  let failure = null;
  try {
    clusterStatus = await report("v1/status");
    drawStatus(clusterStatus);
  } catch (caught) {
    if (!(caught instanceof Refused)) throw caught;
    drawOffline((failure = caught));
  }
  byId("offline").hidden = !failure;
  byId("health").hidden = Boolean(failure);
  document.body.classList.toggle("offline", Boolean(failure));
}

// Returns a link to the same view on a node's own console.
const linkTo = (node, text) => html("a", { href: `//${node.http}/${location.hash}` }, text);

function drawOffline(failure) {
  const name = clusterStatus?.node ?? location.host;
  const others = (clusterStatus?.nodes ?? []).filter((node) => node.name !== name);
  const item = (node) =>
    html("li", {}, linkTo(node, `${node.name} at ${node.http}`), !node.up && ", which was down");
  refresh("serving", html("span.dot.bad", { title: failure.message }), `${name} does not answer`);
  refresh(
    "offline",
    html("b", {}, failure.message),
    " What is shown may be out of date. This page keeps trying",
    others.length ? ", or you can go on at another node:" : ".",
    others.length > 0 && html("ul", {}, others.sort((a, b) => b.up - a.up).map(item)),
  );
  if (!clusterStatus) return;
  const unknown = { up: false, lag_seconds: null, behind: null, disk: null };
  const asNow = (node) => (node.name === name ? { ...node, ...unknown } : node);
  drawNodes(clusterStatus.nodes.map(asNow), clusterStatus.placement);
}

function drawStatus(status) {
  const tone = !status.can_grow ? "bad" : status.problems.length ? "warning" : "good";
  const part = (text, place) => (place % 2 ? html("code", {}, text) : text);
  const remarks = [...status.problems, ...status.notices].map((text) =>
    html("li", { "data-key": text }, text.split(/`([^`]+)`/).map(part)),
  );
  byId("health").className = `notice ${tone}`;
  refresh("health", html("b", {}, status.summary), remarks.length > 0 && html("ul", {}, remarks));
  refresh("serving", html(`span.dot.${tone}`, { title: status.summary }), `via ${status.node}`);
  const moving = status.moving ? `, ${status.moving} on the move` : "";
  const layout = `${counted(status.shards, "shard")}, ${counted(status.replicas, "replica")} each`;
  const colours = status.nodes.some((node) => !node.up) && [
    html("span.key.short", {}, "a copy elsewhere is down"),
    html("span.key.lost", {}, "down, or no majority"),
  ];
  refresh("layout", colours, layout + moving);
  drawNodes(status.nodes, status.placement);
}

function drawNodes(members, placement) {
  const up = new Set(members.filter((node) => node.up).map((node) => node.name));
  const rows = members.map((node) => [
    cell(html(`span.dot.${node.up ? "good" : "bad"}`), html("b", {}, node.name)),
    cell(
      node.up ? badge("up", "good") : badge("down", "bad"),
      node.state !== "member" && badge(node.state, "warning"),
      node.behind && badge("behind", "warning"),
      node.disk?.state === "low" && badge("disk low", "warning"),
      node.disk?.state === "full" && badge("disk full", "bad"),
      node.council && badge("council"),
      node.zone && badge(`zone ${node.zone}`),
    ),
    html("td.code", {}, linkTo(node, node.http)),
    numberCell(node.up ? recentRate(({ nodes }) => nodes.get(node.name) ?? 0) : "–"),
    numberCell(node.lag_seconds === null ? "–" : `${node.lag_seconds.toFixed(1)} s`),
    numberCell(node.disk ? size(node.disk.database_bytes) : "–"),
    numberCell(node.disk ? size(node.disk.room_bytes) : "–"),
    numberCell(node.shards),
    html("td.wide", {}, shardStrip(node, placement, up)),
  ]);
  const figures = ["Requests/s", "Lag", "Size", "Room", "Shards"].map((heading) => [heading]);
  refresh("nodes", stackingTable(["Node", "State", "Address", ...figures, "Placement"], rows));
}

// One place for each shard, filled where the node has a replica.
function shardStrip(node, placement, up) {
  const places = placement.map((replicas, shard) => {
    const live = replicas.filter((name) => up.has(name)).length;
    const health = live === replicas.length ? "whole" : "short";
    const tone = !node.up || live * 2 <= replicas.length ? "lost" : health;
    return svg(
      `rect.${replicas.includes(node.name) ? tone : "elsewhere"}`,
      { x: shard, width: placement.length > 256 ? 1 : 0.78, height: 1 },
      svg("title", {}, `Shard ${shard}: ${replicas.join(", ")}; ${live} up`),
    );
  });
  const box = { viewBox: `0 0 ${placement.length} 1`, preserveAspectRatio: "none" };
  return svg("svg.shards", { ...box, role: "img", "aria-label": `${node.name}'s shards` }, places);
}

function startCluster() {
  poll(updateStatus);
  poll(updateTraffic);
  addEventListener("resize", drawTraffic);
}
