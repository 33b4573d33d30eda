"""A table for a file: each column gets the narrowest type that changes none of its values."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

from quorlite.cli.cell_values import Cell, value_of
from quorlite.cli.rows import BadFile
from quorlite.cli.tables import Column, Table
from quorlite.cli.terminal import quoted
from quorlite.query.describing import MOST_SLOTS, affinity_of
from quorlite.query.tokens import folded
from quorlite.query.tokens import quoted as identifier

_LARGEST_EXACT_IN_A_REAL = 2**53
# As a person or a spreadsheet might write a number: 1,5 or $1,200.00 or (12) or 7 %.
_NUMBER_TO_THE_EYE = re.compile(r"[-+\u2212(\s$€£]*[.,]?\d[\d.,'\u2019\s]*[-)%$€£\s]*")
_CODE = re.compile(r"0\d+")


@dataclass
class _Survey:
    name: str
    types: set[type] = field(default_factory=set)
    has_long_integer: bool = False
    first_text: tuple[int, str] | None = None
    numbers_less_words: int = 0

    def see(self, line: int, cell: Cell) -> None:
        value = value_of(cell)
        if value is None or value == "":
            return
        if isinstance(value, str):
            if self.first_text is None:
                self.first_text = line, value
                self.types.add(str)
            self.numbers_less_words += 1 if _NUMBER_TO_THE_EYE.fullmatch(value) else -1
            return
        self.types.add(type(value))
        self.numbers_less_words += 1
        if isinstance(value, int) and abs(value) > _LARGEST_EXACT_IN_A_REAL:
            self.has_long_integer = True


class NewTable:
    def __init__(self, name: str, key: str | None, file_has_types: bool) -> None:
        self._name = name
        self._key = key
        self._file_has_types = file_has_types
        self._surveys: dict[str, _Survey] = {}

    def see(self, line: int, cells: Mapping[str, Cell]) -> None:
        for name, cell in cells.items():
            (self._surveys.get(name) or self._add_column(line, name)).see(line, cell)

    def table(self) -> Table:
        columns = [
            Column(name, affinity_of(self._type_of(survey), strict=False))
            for name, survey in self._surveys.items()
        ]
        return Table(self._name, columns, [] if self._key is None else [self._key])

    def definition(self) -> str:
        columns = (
            f"{identifier(name)} {self._type_of(survey)}".rstrip()
            + (" NOT NULL PRIMARY KEY" if name == self._key else "")
            for name, survey in self._surveys.items()
        )
        return f"CREATE TABLE {identifier(self._name)} ({', '.join(columns)})"

    def surprises(self) -> Iterator[str]:
        """Why each column that looks like numbers is not, since it will not sort or add as one."""
        if self._file_has_types:
            return
        for name, survey in self._surveys.items():
            if survey.first_text and survey.numbers_less_words > 0:
                line, text = survey.first_text
                if not _CODE.fullmatch(text):
                    yield (
                        f"The column {quoted(name)} is text, because line {line} holds "
                        f"{quoted(text)}, which is not a plain number that SQLite holds exactly."
                    )

    def _add_column(self, line: int, name: str) -> _Survey:
        for other in self._surveys:
            if folded(other) == folded(name):
                raise same_column(line, other, name)
        if len(self._surveys) >= MOST_SLOTS - 1:  # The rowid takes one.
            raise BadFile(line, f"a table cannot have more than {len(self._surveys):,} columns.")
        return self._surveys.setdefault(name, _Survey(name))

    def _type_of(self, survey: _Survey) -> str:
        types = survey.types
        if types == {int}:
            return "INTEGER"
        if types == {bytes}:
            return "BLOB"
        if types <= {str}:
            return "TEXT"
        if types <= {int, float}:
            if survey.name == self._key:
                return "TEXT"  # 1.1 and 1.10 are two keys.
            if not survey.has_long_integer:
                return "REAL"
        # A column with no type keeps each value's own.
        return "" if self._file_has_types or bytes in types else "TEXT"


def same_column(line: int, first: str, second: str) -> BadFile:
    return BadFile(
        line, f"{quoted(first)} and {quoted(second)} are the same column in SQL; rename one."
    )
