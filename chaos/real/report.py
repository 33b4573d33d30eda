"""Draws a run on real processes as one HTML page that loads nothing."""

from collections import Counter, defaultdict
from collections.abc import Callable, Mapping, Sequence
from html import escape
from itertools import groupby
from math import ceil, log10
from typing import Any, get_args

from quorlite.chaos.check.history import Outcome
from quorlite.chaos.faults.nemesis import Episode
from quorlite.chaos.real.run import RunRecord

LEFT, WIDTH, HEIGHT, LANE = 90, 900, 170, 14
POINTS = 300
COLOURS = {
    "committed": "#1a7f37",
    "failed": "#9a6700",
    "unknown": "#cf222e",
    "median": "#0969da",
    "99th percentile": "#8250df",
}
STYLE = """
body { font: 15px/1.5 system-ui, sans-serif; max-width: 1020px; margin: 2em auto; color: #1f2328 }
svg { width: 100%; font-size: 11px; overflow: visible } h2 { font-size: 1em; margin: 1.2em 0 .8em }
h2 span { font-weight: normal; margin-left: 1em } pre { white-space: pre-wrap }
.fault { fill: #cf222e; opacity: .1 } .lane { fill: #cf222e } line { stroke: #d1d9e0 }
polyline { fill: none; stroke-width: 1.6; stroke-linecap: round } text { fill: #59636e }
"""

# A value for each interval, or None where there was nothing to measure.
Series = Sequence[float | None]


def page(record: RunRecord) -> str:
    history, setting = record.history, record.setting
    seconds = max([1, *(txn.ended for txn in history), *(e.ended for e in record.episodes)])
    interval = max(0.25, seconds / POINTS)
    places = range(int(seconds / interval) + 1)
    ended = Counter((txn.outcome, int(txn.ended / interval)) for txn in history)
    took: defaultdict[int, list[float]] = defaultdict(list)
    for txn in history:
        if txn.outcome == "committed":
            took[int(txn.ended / interval)].append(1000 * (txn.ended - txn.began))

    def percentile(fraction: float) -> Series:
        return [
            sorted(took[p])[int(fraction * len(took[p]))] if p in took else None for p in places
        ]

    outcomes: tuple[Outcome, ...] = get_args(Outcome)
    # The drills come after the clients have stopped. A rate of 0 there would look like an outage.
    stopped = max((txn.ended for txn in history), default=0)
    rates = {
        outcome: [ended[outcome, p] / interval if p * interval <= stopped else None for p in places]
        for outcome in outcomes
    }
    top = 20 * ceil(max(ended.values(), default=1) / interval / 20)
    powers = ceil(log10(max([10, *map(max, took.values())])))
    decades = [10**power for power in range(powers + 1)]
    drilled = any(episode.began > stopped for episode in record.episodes)
    drills = f" The clients stop at {stopped:,.0f} s, and the drills follow." * drilled
    latencies = {"median": percentile(0.5), "99th percentile": percentile(0.99)}
    chart = _Charts(len(places) * interval, record.episodes)
    totals = Counter(txn.outcome for txn in history)
    verdict = "A promise was broken" if record.violation else "No violation"
    return f"""<!doctype html>
<html lang="en"><meta charset="utf-8"><meta name="viewport" content="width=device-width">
<title>Quorlite chaos: {verdict}</title><style>{STYLE}</style>
<h1 style="color: {COLOURS["unknown" if record.violation else "committed"]}">{verdict}</h1>
<pre>{escape(record.violation or "")}</pre>
<p>{setting.nodes} nodes, {setting.replicas} replicas, seed {setting.seed}.
{len(record.episodes):,} faults in {seconds:,.0f} s. Transactions:
{", ".join(f"{totals[outcome]:,} {outcome}" for outcome in outcomes)}.
Shading marks a fault.{drills}</p>
{chart.lines("Transactions a second", rates, [0, top // 2, top], lambda rate: rate / top)}
{chart.lines("Latency of commits, ms", latencies, decades, lambda ms: log10(max(ms, 1)) / powers)}
{chart.lanes()}
</html>
"""


class _Charts:
    def __init__(self, seconds: float, episodes: Sequence[Episode]) -> None:
        self._seconds = seconds
        self._episodes = episodes

    def lines(
        self,
        title: str,
        series: Mapping[Any, Series],
        ticks: Sequence[int],
        scale: Callable[[float], float],
    ) -> str:
        shapes = [self._box(episode, "fault", 0, HEIGHT) for episode in self._episodes]
        shapes += [self._rule(HEIGHT * (1 - scale(tick)), f"{tick:,}") for tick in ticks]
        for name, values in series.items():
            step = WIDTH / len(values)
            points = (
                None
                if value is None
                else f"{LEFT + step * (place + 0.5):.1f},{HEIGHT * (1 - scale(value)):.1f}"
                for place, value in enumerate(values)
            )
            # A line across a gap would show commits where there were none.
            for measured, group in groupby(points, bool):
                run = list(filter(None, group))
                if measured:
                    # The first point comes twice, so that a lone one shows as a dot.
                    line = " ".join([run[0], *run])
                    shapes.append(f'<polyline stroke="{COLOURS[name]}" points="{line}"/>')
        legend = "".join(f'<span style="color: {COLOURS[name]}">{name}</span>' for name in series)
        return self._figure(title + legend, shapes, HEIGHT)

    def lanes(self) -> str:
        faults = sorted({episode.fault for episode in self._episodes})
        shapes = [self._rule(LANE * (lane + 0.5), fault) for lane, fault in enumerate(faults)]
        for episode in self._episodes:
            shapes.append(
                self._box(episode, "lane", LANE * faults.index(episode.fault) + 3, LANE - 6)
            )
        return self._figure("Faults", shapes, LANE * len(faults))

    def _figure(self, heading: str, shapes: list[str], height: int) -> str:
        moments = range(0, int(self._seconds) + 1, 5 * ceil(self._seconds / 50))
        axis = (
            f'<text x="{self._x(at):.1f}" y="{height + 16}" text-anchor="middle">{at} s</text>'
            for at in moments
        )
        box = f"0 0 {LEFT + WIDTH + 20} {height + 20}"
        return f'<h2>{heading}</h2><svg viewBox="{box}">{"".join([*shapes, *axis])}</svg>'

    def _box(self, episode: Episode, kind: str, y: float, height: float) -> str:
        x = self._x(episode.began)
        width = max(1, self._x(episode.ended) - x)
        return (
            f'<rect class="{kind}" x="{x:.1f}" y="{y}" width="{width:.1f}" height="{height}">'
            f"<title>{episode.fault}: {', '.join(episode.nodes)}</title></rect>"
        )

    @staticmethod
    def _rule(y: float, label: str) -> str:
        return (
            f'<line x1="{LEFT}" x2="{LEFT + WIDTH}" y1="{y:.1f}" y2="{y:.1f}"/>'
            f'<text x="{LEFT - 6}" y="{y + 4:.1f}" text-anchor="end">{label}</text>'
        )

    def _x(self, seconds: float) -> float:
        return LEFT + WIDTH * seconds / self._seconds
