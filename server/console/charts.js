// Charts of the last minutes. A sample is {at, values}, and a value of null is a gap.

const CHART = { height: 170, left: 56, right: 8, top: 8, bottom: 22 };
// The chart widens its window as it gathers history.
const WINDOWS_SECONDS = [30, 60, 120, 300];

function roundAbove(number) {
  const power = 10 ** Math.floor(Math.log10(number));
  return power * [1, 2, 3, 4, 6, 8, 10].find((step) => step * power >= number);
}

// A scale has its ticks, and gives a value's share of the height.
function linear(values) {
  const highest = roundAbove(Math.max(10, ...values));
  return { ticks: [0, highest / 2, highest], share: (value) => value / highest };
}

// On a linear one, a single slow request would flatten the rest for minutes.
function logarithmic(values) {
  const powers = values.filter(Boolean).map(Math.log10);
  const low = Math.max(-4, Math.floor(Math.min(-3, ...powers)));
  const range = Math.ceil(Math.max(-2, ...powers)) - low;
  return {
    ticks: Array.from({ length: range + 1 }, (_, step) => 10 ** (low + step)),
    share: (value) => Math.max(0, Math.log10(value) - low) / range,
  };
}

function runsOf(samples, place) {
  const runs = [[]];
  for (const sample of samples) {
    if (sample.values[place] === null) runs.push([]);
    else runs.at(-1).push(sample);
  }
  return runs.filter((run) => run.length);
}

function drawChart(id, names, samples, { label, scaleOf, stacked = false }) {
  const { height, left, right, top, bottom } = CHART;
  const width = byId(id).clientWidth;
  if (!width) return;
  const now = samples.at(-1)?.at ?? 0;
  const known = now - (samples[0]?.at ?? 0);
  const span = WINDOWS_SECONDS.find((seconds) => seconds >= known) ?? WINDOWS_SECONDS.at(-1);
  const sum = (values) => values.reduce((total, value) => total + value, 0);
  const level = ({ values }, place) => (stacked ? sum(values.slice(0, place + 1)) : values[place]);
  const scale = scaleOf(samples.flatMap((sample) => names.map((_, place) => level(sample, place))));
  const x = (at) => width - right - ((now - at) / span) * (width - left - right);
  const y = (value) => top + (1 - scale.share(value)) * (height - top - bottom);
  const points = (run, place) => run.map((s) => `${x(s.at)},${y(level(s, place))}`);

  const rules = scale.ticks.map((value) => [
    svg("line.rule", { x1: left, x2: width - right, y1: y(value), y2: y(value) }),
    svg("text", { x: left - 8, y: y(value) + 4, "text-anchor": "end" }, label(value)),
  ]);
  const moments = [
    [span, "start"],
    [span / 2, "middle"],
    [0, "end"],
  ].map(([ago, anchor]) => {
    const place = { x: x(now - ago), y: height - 4, "text-anchor": anchor };
    return svg("text", place, ago ? `${ago} s ago` : "now");
  });
  const shapes = names.map((_, place) =>
    runsOf(samples, place).map((run) => {
      const line = points(run, place);
      if (line.length === 1 && !stacked) {
        return svg(`circle.series-${place}`, { transform: `translate(${line[0]})`, r: 2.5 });
      }
      const edge = stacked ? [...line, ...points(run, place - 1).reverse()] : line;
      return svg(`${stacked ? "polygon" : "polyline"}.series-${place}`, { points: edge.join(" ") });
    }),
  );
  const frame = { width, height, role: "img", "aria-label": `A chart of ${names.join(", ")}` };
  fill(id, svg("svg", frame, rules, moments, shapes));
  fill(
    `${id}-legend`,
    names.map((name, place) => html(`span.key.series-${place}`, {}, name)),
  );
}
