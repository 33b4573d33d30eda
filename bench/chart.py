"""The ratios as an SVG chart, on a logarithmic scale, with Quorlite's wins to the right."""

import math
from collections.abc import Sequence
from html import escape
from statistics import median

from results import Result, rounded

WIDTH, LEFT, RIGHT, TOP, ROW_HEIGHT = 960, 450, 900, 56, 26
MET, MISSED, INK, GRID = "#2b7bba", "#d9730d", "#222", "#ddd"


def chart(results: Sequence[Result]) -> str:
    drawn = [result for result in results if result.has_target]
    leads = [[_lead(result, ratio) for ratio in result.ratios] for result in drawn]
    targets = [_lead(result, result.row.at_least or result.row.at_most) for result in drawn]
    powers = [math.log2(lead) for row in (*leads, targets, [0.5, 2]) for lead in row]
    lowest, highest = math.floor(min(powers)), math.ceil(max(powers))
    bottom = TOP + ROW_HEIGHT * len(drawn)

    def x_of(lead: float) -> float:
        return round(LEFT + (RIGHT - LEFT) * (math.log2(lead) - lowest) / (highest - lowest), 1)

    shapes = [_text(WIDTH / 2, 22, "How many times as fast as its peer Quorlite is", "middle")]
    for power in range(lowest, highest + 1):
        x = x_of(2**power)
        shapes.append(_line(x, TOP - 4, x, bottom, GRID if power else INK))
        shapes.append(
            _text(x, TOP - 10, f"{2**power}" if power >= 0 else f"1/{2**-power}", "middle")
        )
    for place, (result, rounds, target) in enumerate(zip(drawn, leads, targets, strict=True)):
        y = TOP + ROW_HEIGHT * (place + 0.5)
        lead = _lead(result, median(result.ratios))
        shapes += [
            _text(LEFT - 12, y + 4, f"{result.row.label} ({result.peer})", "end"),
            _line(x_of(1), y, x_of(lead), y, MET if result.is_met else MISSED, width=14),
            _line(x_of(min(rounds)), y, x_of(max(rounds)), y, INK),
            f'<circle cx="{x_of(target)}" cy="{y}" r="4" fill="white" stroke="{INK}"/>',
            _text(RIGHT + 12, y + 4, rounded(lead), "start"),
        ]
    legend = "Bar: the median, orange if short of the target. Line: the range. Circle: the target."
    shapes.append(_text(WIDTH / 2, bottom + 24, legend, "middle"))
    return "\n".join(
        [
            f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {WIDTH} {bottom + 40}" '
            f'font-family="sans-serif" font-size="12" fill="{INK}">',
            '<rect width="100%" height="100%" fill="white"/>',
            *shapes,
            "</svg>\n",
        ]
    )


def _lead(result: Result, ratio: float) -> float:
    """A ratio of times is turned over, so that more is better in every row."""
    return ratio if result.row.at_least else 1 / ratio


def _line(x1: float, y1: float, x2: float, y2: float, colour: str, width: int = 1) -> str:
    ends = f'x1="{x1}" y1="{y1}" x2="{x2}" y2="{y2}"'
    return f'<line {ends} stroke="{colour}" stroke-width="{width}"/>'


def _text(x: float, y: float, words: str, anchor: str) -> str:
    return f'<text x="{x}" y="{y}" text-anchor="{anchor}">{escape(words)}</text>'
