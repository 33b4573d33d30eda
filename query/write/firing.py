"""Gives a scratch database the users' triggers, in a form that suits one with few of the rows.

SQLite fires them, so their order, recursion and errors are its own. Only what it would take from
the missing rows is rewritten: automatic ids always, and reads if the tables are not loaded whole.
"""

from collections.abc import Callable, Iterable, Iterator
from itertools import pairwise

import apsw

from quorlite.nodes.sqlite import define
from quorlite.query.analysis.rowids import insertion_of
from quorlite.query.parse.definition_text import Edit, edited
from quorlite.query.parse.statement import WRITES, parse
from quorlite.query.parse.syntax import parse_insert
from quorlite.query.parse.tokens import Kind, folded, quoted, source_text, tokenize, walk
from quorlite.query.parse.trigger_text import TriggerText, row_references
from quorlite.query.schema.model import Definition, Relation
from quorlite.query.schema.relaxing import Relaxed
from quorlite.query.scratch.database import ScratchDatabase
from quorlite.query.search.database import SearchDatabase

# This takes a table and a new row's id, and gives -1 if the id is an automatic one.
GIVEN_ID = "quorlite_given_id"
# This gives SQLite's own count of a trigger's last changes, which a connection's would hide.
_OWN_CHANGES = "quorlite_changes"
# This says whether a RAISE may stop the statement.
_MAY_RAISE = "quorlite_may_raise"

# Given a statement of a trigger and the trigger's table, it yields the statements to run instead.
Rewrite = Callable[[str, Relation | None], Iterable[str]]


class InstalledTriggers:
    """Replaces the triggers of one scratch database, as statements come to need them."""

    def __init__(self, scratch: ScratchDatabase) -> None:
        self._scratch = scratch
        # A table loses its triggers whenever it is relaxed further.
        self._installed: dict[tuple[str, Relaxed], dict[Definition, str]] = {}
        self.is_lenient = False
        define(scratch.connection, _OWN_CHANGES, scratch.connection.changes, 0)
        define(scratch.connection, _MAY_RAISE, self._may_raise, 0)

    def show_as_defined(self) -> None:
        """Put the users' own text in `sqlite_master`, until the open transaction is rolled back."""
        connection, triggers = self._scratch.connection, self._scratch.schema.triggers_on.values()
        connection.config(apsw.SQLITE_DBCONFIG_WRITABLE_SCHEMA, 1)
        connection.executemany(
            "UPDATE sqlite_master SET sql = ? WHERE type = 'trigger' AND name = ?",
            [(each.sql, each.name) for some in triggers for each in some],
        )
        connection.config(apsw.SQLITE_DBCONFIG_WRITABLE_SCHEMA, 0)

    def install(self, triggers: Iterable[Definition], rewrite: Rewrite | None) -> None:
        """See that the database has these triggers rewritten. Others may be left out of it."""
        scratch = self._scratch
        outdated: dict[tuple[str, Relaxed], dict[Definition, str]] = {}
        for trigger in triggers:
            table = scratch.schema.relations.get(name := folded(trigger.table))
            relaxed = scratch.stored.relaxed(table) if table else Relaxed.NOTHING
            installed = self._installed.get((name, relaxed), {})
            if trigger not in installed:
                wanted = outdated.setdefault((name, relaxed), dict(installed))
                wanted[trigger] = self._rewritten(trigger, table, rewrite)
        for (name, relaxed), wanted in outdated.items():
            self._installed.pop((name, relaxed), None)
            # They fire in the reverse order of their creation.
            for trigger in scratch.schema.triggers_on[name]:
                scratch.execute(f"DROP TRIGGER IF EXISTS main.{quoted(trigger.name)}")
                if trigger in wanted:
                    scratch.execute(wanted[trigger])
            self._installed[name, relaxed] = wanted

    def _may_raise(self) -> bool:
        """A run that cannot count goes on, so that it finds all that it lacks and not one row."""
        scratch = self._scratch
        has_missed = isinstance(scratch, SearchDatabase) and scratch.module.run.misses > 0
        return not (self.is_lenient or has_missed)

    def _rewritten(
        self, trigger: Definition, table: Relation | None, rewrite: Rewrite | None
    ) -> str:
        text = TriggerText(trigger.sql)

        def adapted(part: str, has_written: bool) -> Iterator[str]:
            part = self._with_ids(_with_own_calls(part, has_written))
            if table and text.is_before_insert:
                part = _with_unknown_id(part, table)
            yield from rewrite(part, table) if rewrite else [part]

        condition = next(adapted(text.condition, False)) if text.condition else None
        statements, has_written = list[str](), False
        for statement in text.statements:
            statements += adapted(statement, has_written)
            has_written |= parse(statement).verb in WRITES
        return text.rewritten(condition, statements)

    def _with_ids(self, text: str) -> str:
        statement = parse(text)
        if statement.verb not in ("INSERT", "REPLACE"):
            return text
        target = self._scratch.schema.relations.get(parse_insert(statement.tokens, 0).target)
        return insertion_of(statement, target, in_trigger=True).text if target else text


def _with_own_calls(text: str, has_written: bool) -> str:
    """Guard each RAISE. Until a trigger has written, `changes()` is still the connection's."""
    edits = []
    for name, group in pairwise(walk(tokenize(text))):
        if group.kind is Kind.GROUP and name.name == "changes" and has_written and not group.items:
            edits.append(Edit(name.start, name.end, f" {_OWN_CHANGES}"))
        elif name.word == "RAISE" and group.items[1:] and group.items[1].keyword == ",":
            edits.append(Edit(name.start, name.start, f" CASE WHEN {_MAY_RAISE}() THEN "))
            edits.append(Edit(group.end, group.end, " END "))
    return edited(text, edits)


def _with_unknown_id(text: str, table: Relation) -> str:
    """Hide an automatic id from a BEFORE INSERT trigger, since SQLite has not yet chosen one."""
    edits = []
    for reference in row_references(tokenize(text)):
        field = table.by_name.get(reference[2].name)
        if field and field.slot == table.rowid_slot and reference[0].name == "new":
            given = f"{GIVEN_ID}({table.table.id}, {source_text(text, reference)})"
            edits.append(Edit(reference[0].start, reference[2].end, f" CAST({given} AS INT) "))
    return edited(text, edits)
