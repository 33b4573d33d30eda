"""Classifies each form of ALTER TABLE by how many rows SQLite must see to accept or refuse it.

An unknown form is refused. A later SQLite may add one that tests rows, and without the rows it
would always succeed.
"""

from dataclasses import dataclass
from enum import Enum, auto

from quorlite.protocol.errors import SqlError, Unsupported
from quorlite.query.parse.definition_text import TableText
from quorlite.query.parse.statement import Statement
from quorlite.query.parse.tokens import Tokens, folded, walk, words
from quorlite.query.schema.model import Relation, Schema


class RowsTested(Enum):
    """Says how many of a table's rows an ALTER TABLE must be run on."""

    NO_ROWS = auto()
    # One row shows what an added column's default is, and whether it may be added at all.
    ONE_ROW = auto()
    EVERY_ROW = auto()


@dataclass(frozen=True)
class Alteration:
    """Names the table of an ALTER TABLE, and how many rows its form tests."""

    table: str
    needs: RowsTested

    def needs_of(self, relation: Relation, sql: str) -> RowsTested:
        """Return how many rows of this table, which `sql` defines, the ALTER must be run on."""
        # Another table changes only if its foreign keys name the one that is altered.
        if folded(relation.name) != self.table:
            return RowsTested.NO_ROWS
        # Adding a column to a STRICT table tests all its rows against all its constraints.
        tested = "STRICT" in TableText(sql).options and (relation.has_checks or relation.computes)
        return RowsTested.EVERY_ROW if tested and self.needs is RowsTested.ONE_ROW else self.needs


def alteration_in(alter: Statement) -> Alteration:
    """Classify an ALTER that SQLite has accepted, or refuse it."""
    place = _place_of_action(alter)
    needs = RowsTested.EVERY_ROW if replaces_column(alter) else _needs(alter.tokens[place:])
    return Alteration(alter.tokens[place - 1].name, needs)


def may_test_rows(statement: Statement) -> bool:
    """Say whether a change of schema is of a form that a stored row may make fail."""
    if statement.verb == "ALTER":
        action = words(statement.tokens[_place_of_action(statement) :][:1])
        return action in (("ADD",), ("ALTER",))
    return statement.verb == "CREATE" and "INDEX" in words(statement.tokens[1:3])


def replaces_column(statement: Statement) -> bool:
    """Say whether a statement is libSQL's ALTER TABLE ... ALTER COLUMN name TO definition."""
    match words(statement.tokens[:2]), words(statement.tokens[_place_of_action(statement) :]):
        case ("ALTER", "TABLE"), ("ALTER", "COLUMN", _, "TO", _, *_):
            return True
    return False


def table_and_action(alter: Statement, schema: Schema) -> tuple[Relation, Tokens]:
    """Return the table of an ALTER TABLE that SQLite is never shown, and the tokens after it."""
    place = _place_of_action(alter)
    *qualifier, name = (token.name for token in alter.tokens[2:place:2])
    if qualifier in ([], ["main"]) and name in schema.views:
        raise SqlError(f"view {schema.views[name].name} may not be altered")
    if qualifier not in ([], ["main"]) or name not in schema.relations:
        raise SqlError(f"no such table: {'.'.join([*qualifier, name])}")
    return schema.relations[name], alter.tokens[place:]


def _place_of_action(alter: Statement) -> int:
    return 5 if words(alter.tokens[3:4]) == (".",) else 3


def _needs(action: Tokens) -> RowsTested:
    match words(action):
        case ("DROP", _) | ("RENAME", "TO", _) | ("DROP", "COLUMN" | "CONSTRAINT", _):
            return RowsTested.NO_ROWS
        case ("RENAME", _, "TO", _) | ("RENAME", "COLUMN", _, "TO", _):
            return RowsTested.NO_ROWS
        case ("ADD", "CHECK", *_) | ("ADD", "CONSTRAINT", _, "CHECK", *_):
            return RowsTested.EVERY_ROW
        case ("ADD", *_) if not action[1].keyword:
            tested = any(token.keyword in ("CHECK", "AS") for token in walk(action))
            return RowsTested.EVERY_ROW if tested else RowsTested.ONE_ROW
        case ("ALTER", _, "SET", "NOT", "NULL", *_) | (
            "ALTER",
            "COLUMN",
            _,
            "SET",
            "NOT",
            "NULL",
            *_,
        ):
            return RowsTested.EVERY_ROW
        case ("ALTER", _, "DROP", "NOT", "NULL") | ("ALTER", "COLUMN", _, "DROP", "NOT", "NULL"):
            return RowsTested.NO_ROWS
    raise Unsupported("This form of ALTER TABLE is not supported.")
