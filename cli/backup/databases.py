"""Fits a cluster's other databases into a backup, which is one SQLite file.

Their definitions go among the backup's facts. Each table's rows go in a carrier: a table that has
its stored columns and nothing else, so that no name in a definition has to change.
"""

from collections.abc import Iterable

import msgspec
from msgspec.structs import replace

from quorlite.cli.transfer.tables import identifiers
from quorlite.protocol.answers.bulk import Manifest, TableFacts
from quorlite.query.parse.tokens import folded, quoted


class CarriedDatabase(msgspec.Struct, forbid_unknown_fields=True):
    """Describes one such database, and names the carrier of each of its tables."""

    manifest: Manifest
    carriers: list[str]


def with_carriers(
    manifest: Manifest, taken: Iterable[str]
) -> tuple[Manifest, dict[str, CarriedDatabase]]:
    """Return a manifest that has carriers in the place of its other databases, and those."""
    names, carried = set(map(folded, taken)), {}
    definitions, tables = list(manifest.definitions), list(manifest.tables)
    for database, own in manifest.databases.items():
        carried[database] = CarriedDatabase(own, [])
        for table in own.tables:
            name = f"database {database}: {table.name}"
            while folded(name) in names:
                name += "_"
            names.add(folded(name))
            carried[database].carriers.append(name)
            definitions.append(f"CREATE TABLE {quoted(name)} ({identifiers(table.columns)})")
            tables.append(_carrier(table, name))
    return replace(manifest, definitions=definitions, tables=tables, databases={}), carried


def _carrier(table: TableFacts, name: str) -> TableFacts:
    return replace(table, name=name, autoincrement=False)
