"""Parts the b-trees of tables and indexes from their names, to fill or empty them in slices.

SQLite makes or drops a b-tree in one statement, however large. But the schema alone says whose it
is, and that can be edited. An index is given to a stand-in: an empty table with a column for each
term. There it is a partial index, whose condition this module turns on and off. A row that is
inserted with it on and deleted with it off leaves an entry behind, and the reverse takes one away.

So every page is written by SQLite itself. Meanwhile `PRAGMA integrity_check` says that the
stand-in's index has the wrong number of entries, and no more.
"""

from collections.abc import Iterable, Mapping, Sequence
from contextlib import closing

import apsw

from quorlite.nodes.background import Step
from quorlite.nodes.bulk_insert import insert_rows
from quorlite.nodes.database import Database
from quorlite.nodes.orderings import STAND_IN_CONDITION
from quorlite.nodes.sqlite import define
from quorlite.protocol import limits
from quorlite.protocol.items import Values, size_of

# SQLite indexes or drops this much in a few milliseconds.
AT_ONCE_PAGES = 256
_DISCARDED = "discarded_"
# SQLite reads a partial index only if its condition names a column.
_CONDITION = f"id * {STAND_IN_CONDITION}()"
# Without a condition SQLite would clear the table, and its index with it.
_EVERY_ROW = "WHERE id > 0"


def sort_orders(connection: apsw.Connection, index: str) -> list[str]:
    """Give an index's terms as those of its stand-in, whose columns are t0, t1 and so on."""
    terms = connection.execute(
        "SELECT 't' || seqno || ' COLLATE ' || coll || iif(desc, ' DESC', '') "
        "FROM pragma_index_xinfo(?) WHERE key",
        (index,),
    )
    return [str(term) for (term,) in terms]


def columns_for(orders: Sequence[str]) -> str:
    return ", ".join(order.partition(" ")[0] for order in orders)


def first_entries(entries: Iterable[Values], most: int) -> list[Values]:
    """Take as many entries as one step can insert, by their number and their size."""
    taken, size = [], 0
    for entry in entries:
        taken.append(entry)
        size += size_of(entry)
        if len(taken) >= most or size >= limits.SLICE_BYTES:
            break
    return taken


def _index_sql(stand_in: str, orders: Sequence[str]) -> str:
    terms = ", ".join(orders)
    return f"CREATE INDEX {stand_in}_index ON {stand_in} ({terms}) WHERE {_CONDITION}"


class StandIns:
    """Makes stand-ins, changes their indexes' entries, and gives b-trees to other owners.

    An entry is a row's rowid, and then its terms.
    """

    def __init__(self, database: Database) -> None:
        self._execute = database.execute
        self._connection = connection = database.connection
        self._is_on = False
        define(connection, STAND_IN_CONDITION, lambda: self._is_on, 0, deterministic=True)
        listed = self._execute(
            f"SELECT name FROM sqlite_master WHERE type = 'table' AND name GLOB '{_DISCARDED}*'"
        )
        # The tables that wait to be emptied, and the stand-ins whose indexes do.
        self.discarded: list[str] = [name for (name,) in listed]

    def create(self, stand_in: str, orders: Sequence[str]) -> None:
        self._create_table(stand_in, orders)
        self._execute(_index_sql(stand_in, orders))

    def add(self, stand_in: str, entries: Sequence[Values]) -> None:
        self._pass_through(stand_in, entries, adding=True)

    def remove(self, stand_in: str, entries: Sequence[Values]) -> None:
        self._pass_through(stand_in, entries, adding=False)

    def hand_over(self, stand_in: str, index: str, table: str, sql: str) -> None:
        """Make a stand-in's index that of a table, whose rows must have just its entries."""
        self._redefine({f"{stand_in}_index": (index, table, sql)})
        self._execute(f"DROP TABLE {stand_in}")

    def is_small(self, *trees: str) -> bool:
        """Say whether some tables and indexes have few pages, without reading many more."""
        count = "SELECT count(*) FROM (SELECT 1 FROM dbstat WHERE name = ? LIMIT ?)"
        left = AT_ONCE_PAGES
        for tree in trees:
            if (left := left - self._execute(count, (tree, left + 1)).get) < 0:
                return False
        return True

    def discard_index(self, index: str) -> None:
        """Drop an index, or if it is large, leave its pages for `empty_some`."""
        if self.is_small(index):
            self._execute(f"DROP INDEX {index}")
        else:
            self._redefine(self._for_discarding(index))

    def discard_table(self, table: str) -> None:
        """Do the same for a table and its indexes."""
        listed = self._execute("SELECT name FROM pragma_index_list(?)", (table,))
        indexes = [index for (index,) in listed]
        if self.is_small(table, *indexes):
            self._execute(f"DROP TABLE {table}")
            return
        owners: dict[str, tuple[str, str, str]] = {}
        for index in indexes:
            owners |= self._for_discarding(index)
        self.discarded.append(name := f"{self._unused_name()}_rows")
        self._redefine(owners | {table: (name, name, f"CREATE TABLE {name} (unread)")})

    def empty_some(self, step: Step) -> None:
        """Free some pages of the oldest discarded b-tree, and drop it once it is empty.

        Its end goes first, which is likelier to be near the end of the file.
        """
        name, most = self.discarded[0], 2 * limits.SLICE_ROWS
        if orders := sort_orders(self._connection, f"{name}_index"):
            backwards = ", ".join(
                order.removesuffix(" DESC") if order.endswith(" DESC") else f"{order} DESC"
                for order in orders
            )
            self._is_on = True
            query = (
                f"SELECT * FROM {name} INDEXED BY {name}_index WHERE {_CONDITION} "
                f"ORDER BY {backwards}, id DESC"
            )
            with closing(self._execute(query)) as entries:
                found = first_entries(entries, most)
            self.remove(name, found)
        else:
            query = f"SELECT rowid FROM {name} ORDER BY rowid DESC LIMIT {most}"
            found = self._execute(query).fetchall()
            self._connection.executemany(
                f"DELETE FROM {name} WHERE rowid = ?", step.share_of(found)
            )
        if not found:
            self._execute(f"DROP TABLE {self.discarded.pop(0)}")

    def _pass_through(self, stand_in: str, entries: Sequence[Values], adding: bool) -> None:
        self._is_on = adding
        insert_rows(self._connection, stand_in, entries, "INSERT OR FAIL")
        self._is_on = not adding
        self._execute(f"DELETE FROM {stand_in} {_EVERY_ROW}")

    def _create_table(self, stand_in: str, orders: Sequence[str]) -> None:
        self._execute(f"CREATE TABLE {stand_in} (id INTEGER PRIMARY KEY, {columns_for(orders)})")

    def _unused_name(self) -> str:
        return f"{_DISCARDED}{self._connection.pragma('schema_version')}"

    def _for_discarding(self, index: str) -> dict[str, tuple[str, str, str]]:
        orders = sort_orders(self._connection, index)
        self.discarded.append(stand_in := self._unused_name())
        self._create_table(stand_in, orders)
        return {index: (f"{stand_in}_index", stand_in, _index_sql(stand_in, orders))}

    def _redefine(self, trees: Mapping[str, tuple[str, str, str]]) -> None:
        """Give each of some b-trees another name, table and definition."""
        pragma = self._connection.pragma
        pragma("writable_schema", "ON")
        # SQLite reads the schema in this order, and must know an index's table by then.
        self._connection.executemany(
            "UPDATE sqlite_master SET rowid = (SELECT max(rowid) + 1 FROM sqlite_master), "
            "name = ?, tbl_name = ?, sql = ? WHERE name = ?",
            [(*new, old) for old, new in trees.items()],
        )
        # The first has other connections read the schema again, and the second this one.
        pragma("schema_version", pragma("schema_version") + 1)
        pragma("writable_schema", "RESET")
