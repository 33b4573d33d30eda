"""Works out what a write can set off: triggers, and the checks and actions of foreign keys.

SQLite compiles all of those into the statement's program, and its authorizer hears of each.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

import apsw

from quorlite.query.analysis.analyzer import shape_of
from quorlite.query.parse.statement import Statement, parse
from quorlite.query.parse.syntax import UnrecognizedSyntax
from quorlite.query.parse.tokens import Kind, Tokens, folded, tokenize, walk
from quorlite.query.parse.trigger_text import TriggerText
from quorlite.query.schema.foreign_keys import foreign_keys_in
from quorlite.query.schema.model import GENERATED, Definition, Relation, Schema


@dataclass(frozen=True)
class Effects:
    """Describes all that a write may do, whatever its parameters and the rows are."""

    # These are the tables that it may change, its own target among them.
    written: list[Relation] = field(default_factory=list)
    # An UPDATE may set these columns of each table, by the table's folded name.
    assigned: dict[str, set[str]] = field(default_factory=dict)
    triggers: list[Definition] = field(default_factory=list)
    # The triggers may read these tables, or look in them for rows to change.
    read: list[Relation] = field(default_factory=list)
    # This is false if `read` is only a guess from the names in the triggers.
    is_understood: bool = True
    # The foreign keys that it may have to enforce are between these tables.
    linked: list[Relation] = field(default_factory=list)
    # This is true if it may fail and yet keep what it has written, as under OR FAIL.
    may_fail_partly: bool = False
    # This is true of an INSERT that sets nothing off, and either adds every row or fails.
    only_adds: bool = False
    may_replace: bool = False


class Accesses:
    """Collects what SQLite's authorizer reports as read or changed, and by which triggers."""

    def __init__(self, schema: Schema) -> None:
        self._triggers = {each.name for some in schema.triggers_on.values() for each in some}
        self._schema = schema
        # This leaves out what triggers read.
        self.read: dict[str, set[str]] = {}
        self.read_by_triggers: set[str] = set()
        # Each change is an action, a table and perhaps a column. The statement's own come first.
        self.changed: list[tuple[int, str, str]] = []
        self.triggers: set[str] = set()
        self.functions: set[str] = set()

    def observe(self, action: int, table: str, column: str, within: str) -> None:
        """Record one access. `within` names the innermost trigger or view that makes it."""
        if within in self._triggers:
            self.triggers.add(within)
        if action == apsw.SQLITE_READ:
            if within in self._triggers and folded(within) not in self._schema.views:
                self.read_by_triggers.add(folded(table))
            else:
                self.read.setdefault(folded(table), set()).add(folded(column))
        elif action in (apsw.SQLITE_INSERT, apsw.SQLITE_UPDATE, apsw.SQLITE_DELETE):
            self.changed.append((action, folded(table), folded(column)))
        elif action == apsw.SQLITE_FUNCTION:
            self.functions.add(column)

    @property
    def target(self) -> str | None:
        """Return the table or view that the statement itself writes, if it is one of the user's."""
        # Virtual tables such as json_each report writes of their own when they are first used.
        return next((name for _, name, _ in self.changed if name in self._schema.sql_of), None)


def effects_of(
    statement: Statement, accesses: Accesses, schema: Schema, foreign_keys: bool
) -> Effects:
    """Describe a write's effects, from the accesses of a compilation in which they were on."""
    names = dict.fromkeys(name for _, name, _ in accesses.changed if name in schema.relations)
    written = [schema.relations[name] for name in names]
    assigned: dict[str, set[str]] = {}
    for action, name, column in accesses.changed:
        if action == apsw.SQLITE_UPDATE:
            assigned.setdefault(name, set()).add(column)
    # A view that is only read can have the name of a trigger.
    changed = dict.fromkeys(name for _, name, _ in accesses.changed)
    possible = (each for name in changed for each in schema.triggers_on.get(name, ()))
    triggers = [each for each in possible if each.name in accesses.triggers]
    read, is_understood = _tables_read(triggers, schema)
    texts = [*(each.sql for each in triggers), *(schema.sql_of[name] for name in names)]
    words = _conflict_words(statement, texts)
    linked = (
        _linked(written, accesses, assigned, schema, "REPLACE" in words) if foreign_keys else ()
    )
    return Effects(
        written,
        assigned,
        triggers,
        [schema.relations[name] for name in sorted(read)],
        is_understood,
        [schema.relations[name] for name in sorted(set(linked)) if name in schema.relations],
        "FAIL" in words,
        statement.verb == "INSERT" and len(names) == 1 and not (triggers or words),
        "REPLACE" in words,
    )


def names_in_statement(tokens: Tokens, schema: Schema, views_seen: set[str]) -> Iterator[str]:
    """Yield everything that could be a table's name, here and in the views that could be meant."""
    for token in walk(tokens):
        if token.kind in (Kind.WORD, Kind.QUOTED, Kind.STRING):
            yield (name := token.name)
            if name in schema.views and name not in views_seen:
                views_seen.add(name)
                yield from names_in_statement(tokenize(schema.sql_of[name]), schema, views_seen)


def _tables_read(triggers: Iterable[Definition], schema: Schema) -> tuple[set[str], bool]:
    read, is_understood = set[str](), True
    for part in (parse(text) for each in triggers for text in TriggerText(each.sql).parts):
        try:
            references = shape_of(part, schema, replaces=False).references
            read.update(folded(reference.relation.name) for reference in references)
        except (UnrecognizedSyntax, RecursionError):
            read.update(schema.relations.keys() & names_in_statement(part.tokens, schema, set()))
            is_understood = False
    return read, is_understood


def _conflict_words(statement: Statement, definitions: Iterable[str]) -> set[str]:
    """Return the words by which the statement or these definitions may get past a conflict."""
    wanted = {"FAIL", "REPLACE", "IGNORE", "CONFLICT"}
    likely = (sql for sql in definitions if any(word in sql.upper() for word in wanted))
    every = (statement.tokens, *map(tokenize, likely))
    return wanted & {token.word for tokens in every for token in walk(tokens)}


def _linked(
    written: Iterable[Relation],
    accesses: Accesses,
    assigned: dict[str, set[str]],
    schema: Schema,
    replaces: bool,
) -> Iterator[str]:
    """Yield the tables at both ends of each foreign key that these changes could break."""
    keys, actions = foreign_keys_in(schema), {change[:2] for change in accesses.changed}
    for relation in written:
        name = folded(relation.name)
        may_change = changed_by_update(relation, assigned.get(name, set()))
        for key in keys.of(relation):
            if (apsw.SQLITE_INSERT, name) in actions or not may_change.isdisjoint(key.columns):
                yield from (name, key.parent)
        for key in keys.to(relation):
            deletes = replaces or (apsw.SQLITE_DELETE, name) in actions
            if deletes or not may_change.isdisjoint(key.parent_columns):
                yield from (name, key.child)


def changed_by_update(relation: Relation, assigned: set[str]) -> set[str]:
    """Return the declared columns whose values may change when these are set."""
    set_fields = {relation.by_name.get(column) for column in assigned}
    # SQLite calls the rowid so, even if a column has that name.
    if "rowid" in assigned and relation.rowid_slot is not None:
        set_fields.add(relation.by_slot[relation.rowid_slot])
    return {
        name
        for name, each in relation.declared_names.items()
        if each in set_fields or (assigned and each.slot == GENERATED)
    }
