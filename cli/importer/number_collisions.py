"""Finds two cells of a column that differ as text and would be one number."""

import re
from typing import cast

from quorlite.cli.formats.cell_values import number_of
from quorlite.cli.formats.numerals import Numeral
from quorlite.cli.importer.column_survey import Place
from quorlite.nodes.sqlite import connect

# A version, a section or a code has no sign, and a small number after its point. Prices and
# coordinates give themselves away with a cell such as 100, 10.00, -3.07 or 48.8566.
_VERSION = re.compile(r"\s*(?:[0-9]{1,2}|[0-9]+[.,](?!00)1?[0-9]{1,2})\s*")


class NumberCollisions:
    """Keeps the numbers seen so far in a temporary database, so that memory stays bounded."""

    def __init__(self) -> None:
        self._seen = connect("")
        self._seen.execute(
            "BEGIN; CREATE TABLE seen (name, number, spelling, line, text, "
            "PRIMARY KEY (name, number)) WITHOUT ROWID"
        )
        # The first two cells that collide, for each column in which they must be kept apart.
        self.found: dict[str, tuple[Place, Place]] = {}
        # The columns that cannot be versions, where 1.5 and 1.50 mean the same.
        self.quantities: set[str] = set()

    def close(self) -> None:
        self._seen.close()

    def see(self, name: str, place: Place, numeral: Numeral, is_key: bool) -> None:
        """Note a cell. In a key any two spellings differ. Elsewhere 3 is 3.0, but 3.1 not 3.10."""
        if is_key:
            self._add(name, number_of(numeral.plain), place.text, place)
        elif not _VERSION.fullmatch(place.text):
            self.quantities.add(name)
            self.found.pop(name, None)
        elif numeral.fraction and numeral.fraction != "0":
            self._add(name, float(numeral.plain), numeral.fraction, place)

    def _add(self, name: str, number: float | str, spelling: str, place: Place) -> None:
        [(first_spelling, line, text)] = self._seen.execute(
            "INSERT INTO seen VALUES (?, ?, ?, ?, ?) ON CONFLICT DO UPDATE SET line = line "
            "RETURNING spelling, line, text",
            (name, number, spelling, *place),
        ).fetchall()
        if first_spelling != spelling:
            self.found.setdefault(name, (Place(cast(int, line), str(text)), place))
