"""Turns a dump of a SQLite file into statements that a cluster takes.

Any dump reaches into SQLite's own tables. That of an export also has `kv`, tables' placement, a
table for each materialized view, and one for the keys' ttls. Dumps differ in the order of their
tables, so what depends on another table waits until the dump ends.
"""

import re
from collections.abc import Callable
from dataclasses import replace

from quorlite.cli.backup.format import OWN_COLUMNS, OWN_TABLE
from quorlite.cli.shell.dump_foreign_keys import OPENING, DumpForeignKeys
from quorlite.cli.shell.dump_keys import HeldRows, load_keys
from quorlite.cli.shell.dump_virtual_tables import VirtualTables
from quorlite.cli.shell.splitter import ScriptEntry
from quorlite.cli.shell.state import Shell, ShellError
from quorlite.cli.transfer.lifetimes import Countdown, exported_table_in
from quorlite.cli.transfer.placement_text import imported_definition, members_of
from quorlite.cli.transfer.tables import SchemaObject, definition_of
from quorlite.protocol.statement_kinds import transaction_control
from quorlite.query.parse.tokens import folded, tokenize
from quorlite.query.schema.model import KV_DEFINITION
from quorlite.query.schema.view_tables import view_sql_in

_IGNORED = re.compile(
    r"(PRAGMA\s+writable_schema\s*=\s*\w+"
    r"|CREATE TABLE (IF NOT EXISTS )?sqlite_(sequence|stat\d)\([\w, ]*\))\s*;?\s*",
    re.IGNORECASE,
)
_BACKUP = re.compile(rf"CREATE TABLE {OWN_TABLE}_* \({OWN_COLUMNS}\)")
_NAME = r"""(?:[^\s"'`\[(),;]++|(?:"[^"]*+")++|(?:'[^']*+')++|(?:`[^`]*+`)++|\[[^\]]*+\])"""
_ROW = re.compile(rf"INSERT INTO ({_NAME}) ?(?:\((?:{_NAME}|,)*+\) )?VALUES ?\(")
# Outside its strings and names, a dump's row has no query and no clause.
_COMPUTED = re.compile(
    r"""(?:'[^']*+'|"[^"]*+"|[^'"\w]++|(?!(?:select|returning|in|on)\b)\w++)*+\w""", re.IGNORECASE
)
# The sqlite3 program adds IF NOT EXISTS where a name is in quotes.
_TABLE = re.compile(rf"CREATE TABLE (?:IF NOT EXISTS )?(?P<name>{_NAME})\s*\(")
_ON_TABLES = re.compile(r"CREATE (?:UNIQUE INDEX|INDEX|VIEW|TRIGGER) ")
_ON_INTERNAL_TABLE = re.compile(r'(?:DELETE FROM|ANALYZE) "?sqlite_')


class Dump:
    """Rewrites or delays a dump's statements on their way to `run`, and passes others on."""

    def __init__(
        self, shell: Shell, run: Callable[[ScriptEntry], None], flush: Callable[[], None]
    ) -> None:
        """`flush` sends the writes that `run` has buffered."""
        self._shell = shell
        self._run = run
        self._flush = flush
        self._begun = False
        self._rows: HeldRows | None = None
        self._kv: ScriptEntry | None = None
        # These look like an export's table of ttls. Only the one with the longest name can be.
        self._ttl_tables: dict[SchemaObject, ScriptEntry] = {}
        self._views: set[str] = set()
        self._definitions: list[ScriptEntry] = []
        self._holds_trigger = False
        self._virtual = VirtualTables(shell.session, run)
        self._foreign_keys = DumpForeignKeys(shell.session, flush)

    @property
    def is_holding(self) -> bool:
        """Whether some of the entries so far are still to be run."""
        return bool(self._rows or self._ttl_tables or self._definitions or self._virtual.is_holding)

    def take(self, entry: ScriptEntry) -> None:
        """Run, rewrite, hold or skip the script's next statement."""
        # A person at the prompt is told that virtual tables are not supported.
        if _IGNORED.fullmatch(entry.text) or (
            not self._shell.at_prompt and self._virtual.take(entry)
        ):
            return
        if (adapted := self._virtual.adapted(entry)) is None:
            return
        entry, sql = adapted, adapted.text
        _refuse_backup(sql)
        if row := _ROW.match(sql):
            self._foreign_keys.before_row(
                f"INSERT INTO {row[1]} ", lambda: bool(_COMPUTED.match(sql))
            )
            self._take_row(entry, row)
            return
        self._foreign_keys.resume()
        if table := _TABLE.match(sql):
            self._take_table(entry, table)
        elif _ON_TABLES.match(sql) and self.is_holding:
            self._definitions.append(entry)
            self._holds_trigger |= sql.startswith("CREATE TRIGGER")
        elif _ON_INTERNAL_TABLE.match(sql) or _ON_TABLES.match(sql):
            self._run(entry)
        else:
            self._take_other(entry)

    def finish(self) -> None:
        """Run what is held at the script's end, unless the keys' ttls may have been cut off."""
        if self._begun and self._shell.autocommit and self.is_holding:
            raise ShellError("The dump ended without a COMMIT.")
        self._release()

    def close(self) -> None:
        """Forget what is held, and leave the connection's settings as the script has set them."""
        self._foreign_keys.close()
        self._forget()

    def _forget(self) -> None:
        if self._rows:
            self._rows.close()
        self._virtual.close()
        self._rows = self._kv = None
        self._holds_trigger = False
        self._ttl_tables, self._views, self._definitions = {}, set(), []

    def _take_other(self, entry: ScriptEntry) -> None:
        """Run a statement that ends a dump, begins one, or is no part of any."""
        action = transaction_control(entry.text)
        if action != "ROLLBACK":
            self._release()
        if action is None:
            self._foreign_keys.report()
        self._run(entry)
        if action == "COMMIT":
            self._foreign_keys.report()
        self.close()
        self._foreign_keys.in_dump = entry.text == OPENING and not self._shell.at_prompt
        self._begun = self._begun if action is None else action in ("BEGIN", "BEGIN IMMEDIATE")

    def _take_table(self, entry: ScriptEntry, table: re.Match[str]) -> None:
        text = entry.text.removesuffix(";")
        sql = "CREATE TABLE " + text[table.start("name") :]
        if sql == KV_DEFINITION:
            self._kv = entry
        elif view_sql := view_sql_in(sql.replace("(\r\n", "(\n", 1)):
            self._views.add(folded(definition_of(sql).name))
            self._definitions.append(replace(entry, text=view_sql))
        elif exported_table_in([definition := definition_of(sql)]):
            self._ttl_tables[definition] = entry
        else:
            db = self._shell.session.database
            self._foreign_keys.note_table(definition)
            self._run(replace(entry, text=imported_definition(text, lambda: members_of(db))))

    def _take_row(self, entry: ScriptEntry, row: re.Match[str]) -> None:
        if not (self._kv or self.is_holding):
            self._run(entry)
            return
        table = tokenize(row[1])[0].name
        # A dump has no rows after its triggers. Those of any other script must fire them.
        if self._holds_trigger or _COMPUTED.match(entry.text):
            self._release()
            self._run(entry)
        elif self._virtual.take_row(table, entry):
            return
        elif (table == "kv" and self._kv) or any(folded(d.name) == table for d in self._ttl_tables):
            self._rows = self._rows or HeldRows()
            self._rows.add(table, entry)
        # A materialized view's rows are computed again from its base table.
        elif table not in self._views:
            self._run(entry)

    def _release(self) -> None:
        """Run the held statements, and forget them."""
        if self.is_holding:
            self._run_held()
            self._flush()
        self._forget()

    def _run_held(self) -> None:
        """Run the held definitions, and then write the keys with their ttls."""
        rows, ttls = self._rows, folded(exported_table_in(self._ttl_tables) or "")
        has_ttls = bool(rows and rows.has(ttls))
        # An export's table of ttls comes with kv. An export without keys has an empty one only
        # beside a user's table of that kind. Any other is the user's own.
        if not (self._kv or (not has_ttls and (self._begun or len(self._ttl_tables) > 1))):
            ttls, has_ttls = "", False
        for definition, created in self._ttl_tables.items():
            if folded(definition.name) != ttls:
                self._run(created)
                for entry in rows.entries(folded(definition.name)) if rows else ():
                    self._run(entry)
        self._virtual.release_users_tables()
        for entry in self._definitions:
            self._run(entry)
        self._flush()
        self._virtual.fill()
        if rows and has_ttls:
            countdown = Countdown(self._shell.ttl_from_now)
            load_keys(rows, ttls, self._shell.session, countdown)
            countdown.report()
        elif rows:
            for entry in rows.entries("kv"):
                self._run(entry)


def _refuse_backup(sql: str) -> None:
    # Its keys would lose their ttls, and its tables their placement and what was set aside.
    if _BACKUP.match(sql):
        raise ShellError(
            "This is a dump of a backup; load the file itself with `quorlite restore`."
        )
