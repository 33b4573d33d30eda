"""The figures of each row over the rounds, and their Markdown table."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from statistics import median

from measures import Row


@dataclass
class Series:
    """One side's figures, a round each."""

    figures: list[float] = field(default_factory=list)
    cpu_microseconds: list[float] = field(default_factory=list)


@dataclass
class Result:
    row: Row
    peer: str
    ours: Series = field(default_factory=Series)
    theirs: Series = field(default_factory=Series)
    floor: Series = field(default_factory=Series)

    @property
    def ratios(self) -> list[float]:
        return self.ratios_of(self.ours)

    def ratios_of(self, series: Series) -> list[float]:
        """Each is of two neighbouring runs, so that a drift in the machine's speed cancels."""
        pairs = zip(series.figures, self.theirs.figures, strict=False)
        return [ours / theirs for ours, theirs in pairs]

    @property
    def has_target(self) -> bool:
        return bool(self.ratios and (self.row.at_least or self.row.at_most))

    @property
    def is_met(self) -> bool:
        ratio = median(self.ratios)
        return (self.row.at_least or 0) <= ratio <= (self.row.at_most or ratio)


def rounded(figure: float) -> str:
    return f"{figure:,.0f}" if figure >= 100 else f"{figure:.3g}"


def markdown(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join(f"| {' | '.join(cells)} |" for cells in lines)


def ratio_table(results: Sequence[Result]) -> str:
    header = ("work", "Quorlite", "peer", "its figure", "ratio", "range", "target", "met")
    return markdown(header, map(_ratio_cells, results))


def cpu_table(results: Sequence[Result]) -> str:
    rows = [
        (result.row.label, _median(ours, "µs"), _median(result.theirs.cpu_microseconds, "µs"))
        for result in results
        if (ours := result.ours.cpu_microseconds)
    ]
    header = ("CPU time of all servers, per operation", "Quorlite", "peer")
    return markdown(header, rows) if rows else ""


def floor_table(results: Sequence[Result]) -> str:
    rows = [
        (
            *(result.row.label, _median(result.floor.figures, result.row.unit)),
            *(rounded(median(ratios)), _range(ratios)),
            _median(result.floor.cpu_microseconds, "µs"),
        )
        for result in results
        if (ratios := result.ratios_of(result.floor))
    ]
    header = ("work", "the floor", "ratio", "range", "its CPU time")
    return markdown(header, rows) if rows else ""


def _range(ratios: Sequence[float]) -> str:
    return f"{rounded(min(ratios))} to {rounded(max(ratios))}"


def _ratio_cells(result: Result) -> list[str]:
    row, ratios = result.row, result.ratios
    cells = [row.label, _median(result.ours.figures, row.unit)]
    if ratios:
        cells += [result.peer, _median(result.theirs.figures, row.unit), rounded(median(ratios))]
        cells.append(_range(ratios))
    if result.has_target:
        bound = f"at least {row.at_least:.3g}" if row.at_least else f"at most {row.at_most:.3g}"
        cells += [bound, "yes" if result.is_met else "**no**"]
    return cells + [""] * (8 - len(cells))


def _median(figures: Sequence[float], unit: str) -> str:
    return f"{rounded(median(figures))} {unit}".strip() if figures else ""
