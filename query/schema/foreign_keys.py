"""Reads the foreign keys out of a schema's definitions, and finds the tables at both their ends."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from functools import lru_cache

from quorlite.query.parse.definition_text import TableText
from quorlite.query.parse.tokens import Kind, Tokens, folded, split, walk, words
from quorlite.query.schema.model import Relation, Schema

NO_ACTION = "NO ACTION"
# These actions change a parent's children. The other two only refuse.
CHANGING_ACTIONS = ("CASCADE", "SET NULL", "SET DEFAULT")


@dataclass(frozen=True)
class ForeignKey:
    """Describes one foreign key. Its names are folded, and its parent need not exist."""

    child: str
    columns: tuple[str, ...]
    parent: str
    # These are the parent's primary key, if the definition names no columns.
    parent_columns: tuple[str, ...]
    on_delete: str = NO_ACTION
    on_update: str = NO_ACTION
    deferred: bool = False


class ForeignKeys:
    """Lists a schema's foreign keys by the table at either end."""

    def __init__(self, schema: Schema) -> None:
        self._by_child: dict[str, list[ForeignKey]] = {}
        self._by_parent: dict[str, list[ForeignKey]] = {}
        for name in schema.relations:
            for key in declared_in(name, schema.sql_of[name]):
                if not key.parent_columns and key.parent in schema.relations:
                    key = replace(key, parent_columns=primary_key_in(schema.sql_of[key.parent]))
                self._by_child.setdefault(name, []).append(key)
                self._by_parent.setdefault(key.parent, []).append(key)

    def __iter__(self) -> Iterator[ForeignKey]:
        return (key for keys in self._by_child.values() for key in keys)

    def of(self, child: Relation) -> list[ForeignKey]:
        return self._by_child.get(folded(child.name), [])

    def to(self, parent: Relation) -> list[ForeignKey]:
        return self._by_parent.get(folded(parent.name), [])


@lru_cache(maxsize=8)
def foreign_keys_in(schema: Schema) -> ForeignKeys:
    return ForeignKeys(schema)


# Each change of schema asks again about every table.
@lru_cache(maxsize=4096)
def declared_in(table: str, sql: str) -> tuple[ForeignKey, ...]:
    """Return the foreign keys of a CREATE TABLE, in the order written."""
    if "references" not in folded(sql):
        return ()
    keys: list[ForeignKey] = []
    for part in split(TableText(sql).body.items):
        for place, token in enumerate(part):
            rest = part[place + 1 :]
            if token.keyword == "REFERENCES":
                of_table = place > 2 and words(part[place - 3 : place - 1]) == ("FOREIGN", "KEY")
                columns = _names(part[place - 1].items) if of_table else (part[0].name,)
                keys.append(_foreign_key(table, columns, rest))
            elif token.keyword == "DEFERRABLE" and keys:
                # SQLite applies this to the latest foreign key, even that of an earlier column.
                deferred = words(rest[:2]) == ("INITIALLY", "DEFERRED")
                keys[-1] = replace(keys[-1], deferred=deferred and part[place - 1].keyword != "NOT")
    return tuple(keys)


def actions_in_words(tables: Mapping[str, str]) -> Iterator[str]:
    """Describe each action that changes children, given the CREATE TABLE of each table."""
    spelled = {folded(name): name for name in tables}
    for name, sql in tables.items():
        for key in declared_in(folded(name), sql):
            events = {"DELETE": key.on_delete, "UPDATE": key.on_update}
            if actions := [
                f"ON {e} {does}" for e, does in events.items() if does in CHANGING_ACTIONS
            ]:
                parent = spelled.get(key.parent, key.parent)
                yield f"{' and '.join(actions)}, from {parent} to {name} ({', '.join(key.columns)})"


def _foreign_key(child: str, columns: tuple[str, ...], clause: Tokens) -> ForeignKey:
    """Read what follows REFERENCES."""
    parent, *rest = clause
    parent_columns = _names(rest.pop(0).items) if rest and rest[0].kind is Kind.GROUP else ()
    actions = dict.fromkeys(("DELETE", "UPDATE"), NO_ACTION)
    while rest and rest[0].word in ("ON", "MATCH"):
        length = 2 if rest[0].word == "MATCH" else 4 if rest[2].word in ("SET", "NO") else 3
        actions[rest[1].word] = " ".join(words(rest[2:length]))
        del rest[:length]
    return ForeignKey(
        child, columns, parent.name, parent_columns, actions["DELETE"], actions["UPDATE"]
    )


def _names(columns: Tokens) -> tuple[str, ...]:
    ungrouped = ([t for t in walk(column) if t.kind is not Kind.GROUP] for column in split(columns))
    return tuple(column[0].name for column in ungrouped)


@lru_cache(maxsize=4096)
def primary_key_in(sql: str) -> tuple[str, ...]:
    """Return the folded names of the columns of a CREATE TABLE's primary key."""
    table = TableText(sql)
    for clause in table.of_kind("PRIMARY"):
        names = _names(clause.operand) if clause.column is None else (clause.column,)
        return tuple(dict.fromkeys(names)) if "WITHOUT" in table.options else names
    return ()
