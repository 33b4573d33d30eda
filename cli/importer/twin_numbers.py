"""Finds two cells of a column that differ as text and would be one number."""

from typing import cast

from quorlite.cli.formats.cell_values import number_of
from quorlite.cli.formats.numerals import Numeral
from quorlite.cli.importer.column_survey import Place
from quorlite.nodes.sqlite import connect


class TwinNumbers:
    def __init__(self) -> None:
        self._seen = connect("")
        self._seen.execute(
            "BEGIN; CREATE TABLE seen (name, number, spelling, line, text, "
            "PRIMARY KEY (name, number)) WITHOUT ROWID"
        )
        self.found: dict[str, tuple[Place, Place]] = {}

    def close(self) -> None:
        self._seen.close()

    def see(self, name: str, place: Place, numeral: Numeral, is_key: bool) -> None:
        """Note a cell. In a key any two spellings differ. Elsewhere 3 is 3.0, but 3.1 not 3.10."""
        if is_key:
            self._add(name, number_of(numeral.plain), place.text, place)
        elif numeral.fraction and numeral.fraction.strip("0") and not numeral.exponent:
            self._add(name, float(numeral.plain), numeral.fraction, place)
            # Versions and sections count on from 3.9 to 3.10.
            if numeral.fraction in ("9", "10"):
                self._add(name, f"{numeral.sign}{numeral.whole}", numeral.fraction, place)

    def _add(self, name: str, number: float | str, spelling: str, place: Place) -> None:
        [(first_spelling, line, text)] = self._seen.execute(
            "INSERT INTO seen VALUES (?, ?, ?, ?, ?) ON CONFLICT DO UPDATE SET line = line "
            "RETURNING spelling, line, text",
            (name, number, spelling, *place),
        ).fetchall()
        if first_spelling != spelling:
            self.found.setdefault(name, (Place(cast(int, line), str(text)), place))
