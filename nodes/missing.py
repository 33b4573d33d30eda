"""Records as losses whatever a rewrite could not copy into the new database."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

import apsw

from quorlite.nodes.database import recall, remember
from quorlite.nodes.identity import VOTES_IN_DOUBT
from quorlite.nodes.tables import KEEP_PLACE
from quorlite.protocol.catalog import COUNCIL_SHARD, Catalog
from quorlite.protocol.messages import LossKind

# A table, a key and a shard.
_Name = tuple[int, bytes, int]
# A loss may be on record from earlier damage, and must then not shrink.
_RECORD = (
    "INSERT INTO losses VALUES (?, ?, ?, ?, ?) ON CONFLICT DO UPDATE SET version = iif("
    f"kind = '{LossKind.RECENT.value}', min(version, excluded.version), "
    "max(version, excluded.version))"
)


@dataclass
class Missing:
    """Lists what a rewrite could not read."""

    # Which of the node's own tables, and of the tables of rows, lack what has no name.
    parts: list[str] = field(default_factory=list)
    tables: set[int] = field(default_factory=set)
    # Each row that is lost, and whether its current version is.
    rows: dict[_Name, bool] = field(default_factory=dict)


class LossRecorder:
    """Turns what a rewrite is missing into rows of the new database's `losses` table."""

    def __init__(self, draft: apsw.Connection, tables: list[int], missing: Missing) -> None:
        self._draft = draft
        self._tables = tables
        self._missing = missing
        self._complete = self._marks("complete")
        found = [self._value("SELECT max(version) FROM log"), *self._complete.values()]
        if "facts" in missing.parts:
            found += [self._value(f"SELECT max(version) FROM rows_{table}") for table in tables]
        # The cluster's clock has reached the first. The second may be this node's alone.
        self._newest = max(found)
        self._clock = max(self._newest, recall(draft, "clock", int) or 0)

    def run(self) -> list[str]:
        """Record the losses, and give a sentence for the log on each kind."""
        missing, said = self._missing, []
        self._name_more_rows()
        if missing.rows:
            self._record_rows()
            said.append(
                f"Other replicas are asked for the rows that cannot be read: {len(missing.rows):,}."
            )
        if missing.parts or missing.tables:
            self._record_the_unnamed()
            lacking = [*missing.parts, *(["some rows"] if missing.tables else [])]
            said.append(
                f"The node may have lost votes. It cannot read all of: {', '.join(lacking)}."
            )
        return said

    def _name_more_rows(self) -> None:
        """Take a row for lost if only its history is left, or only the mark of an earlier loss."""
        queries = [
            f"SELECT {table}, key, shard FROM history_{table} "
            f"EXCEPT SELECT {table}, key, shard FROM rows_{table}"
            for table in sorted(self._missing.tables)
        ]
        if "losses" in self._missing.parts:
            marked = "SELECT {0}, key, shard FROM rows_{0} WHERE version = 0"
            queries += map(marked.format, self._tables)
        for query in queries:
            self._missing.rows |= dict.fromkeys(self._rows(query), True)

    def _record_rows(self) -> None:
        highest = self._highest_versions()
        for name, is_current in self._missing.rows.items():
            table, key, shard = name
            self._draft.execute(KEEP_PLACE.format(table=table), (key, shard))
            query = f"SELECT version FROM rows_{table} WHERE key = ? AND shard = ?"
            current = self._value(query, key, shard)
            through = highest[name] if is_current or not current else current - 1
            self._draft.execute(_RECORD, (LossKind.ROW.value, *name, through))

    def _highest_versions(self) -> dict[_Name, int]:
        """Give the highest version that each lost row can have had.

        The lower that is, the further behind a peer can be and still make the row good.
        """
        if {"log", "facts"}.intersection(self._missing.parts):
            return dict.fromkeys(self._missing.rows, self._clock)
        # The log lists every write above either mark. Format 2 has only the second.
        audited, horizon = self._marks("audited"), self._marks("horizon")
        highest = {
            name: audited.get(name[2]) or horizon.get(name[2], 0) for name in self._missing.rows
        }
        for version, *logged in self._rows("SELECT version, tbl, key, shard FROM log"):
            if (name := tuple(logged)) in highest:
                highest[name] = max(highest[name], version)
        return highest

    def _record_the_unnamed(self) -> None:
        draft, missing, shards = self._draft, self._missing, self._shards()
        for shard in shards:
            if missing.parts:
                since = self._complete.get(shard, 0)
                draft.execute(_RECORD, (LossKind.RECENT.value, 0, b"", shard, since))
            for table in sorted(missing.tables):
                draft.execute(_RECORD, (LossKind.TABLE.value, table, b"", shard, self._clock))
        if missing.tables or {"facts", "losses"}.intersection(missing.parts):
            # The history may have holes that nothing tells of.
            remember(draft, "horizon", dict.fromkeys(shards, self._newest))
        remember(draft, VOTES_IN_DOUBT, True)
        remember(draft, "clock", self._clock)

    def _shards(self) -> list[int]:
        """Give every shard that the node may hold. It drops the others' losses when it starts."""
        sources = ["log"]
        shards = {*self._complete}
        if "facts" in self._missing.parts or not shards:
            sources += [f"rows_{table}" for table in self._tables]
            if catalog := recall(self._draft, "catalog", Catalog):
                shards |= {*range(len(catalog.shards)), COUNCIL_SHARD}
        for source in sources:
            shards.update(shard for (shard,) in self._rows(f"SELECT DISTINCT shard FROM {source}"))
        return sorted(shards) or [0]

    def _marks(self, name: str) -> dict[int, int]:
        return recall(self._draft, name, dict[int, int]) or {}

    def _rows(self, query: str) -> Iterable[Any]:
        return self._draft.execute(query)

    def _value(self, query: str, *parameters: int | bytes) -> int:
        return int(self._draft.execute(query, parameters).get or 0)
