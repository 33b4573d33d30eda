"""Finds the parts of a CREATE TABLE or a CREATE INDEX among its tokens, so that they can be edited.

Whatever is not edited stays as the user wrote it.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Literal, NamedTuple

from quorlite.query.parse.syntax import ordering
from quorlite.query.parse.tokens import Kind, Token, Tokens, find, split, tokenize, walk, words

ClauseKind = Literal["NOT NULL", "PRIMARY", "UNIQUE", "CHECK", "DEFAULT", "AS", "COLLATE"]
_TABLE_CONSTRAINTS = ("CONSTRAINT", "PRIMARY", "UNIQUE", "CHECK", "FOREIGN")
# These may follow a clause's last operand, in this order, and each takes so many tokens.
_SUFFIXES = {
    ("ASC",): 1,
    ("DESC",): 1,
    ("ON", "CONFLICT"): 3,
    ("AUTOINCREMENT",): 1,
    ("STORED",): 1,
    ("VIRTUAL",): 1,
}


class Edit(NamedTuple):
    """Replaces the characters from `start` to `end` of some SQL with `text`."""

    start: int
    end: int
    text: str


def edited(sql: str, edits: Iterable[Edit]) -> str:
    """Apply edits that do not overlap."""
    parts, copied = [], 0
    for edit in sorted(edits):
        parts += [sql[copied : edit.start], edit.text]
        copied = edit.end
    return "".join([*parts, sql[copied:]])


def names_in(tokens: Tokens) -> set[str]:
    """Give everything that could be a column's name, folded."""
    return {t.name for t in walk(tokens) if t.kind in (Kind.WORD, Kind.QUOTED, Kind.STRING)}


@dataclass(frozen=True)
class Clause:
    """Holds a constraint of a column, or with no `column`, of the table."""

    kind: ClauseKind
    column: str | None
    tokens: Tokens
    # This is the name after a CONSTRAINT just before it, as it was written.
    name: str

    @property
    def group(self) -> Token | None:
        """Return the expression or the list of columns that the clause has in parentheses."""
        return next((token for token in self.tokens if token.kind is Kind.GROUP), None)

    @property
    def operand(self) -> Tokens:
        return self.group.items if self.group else ()

    def replaced_by(self, text: str) -> Edit:
        return Edit(self.tokens[0].start, self.tokens[-1].end, f" {text} ")


class TableText:
    """Cuts a CREATE TABLE into its columns, constraints and options."""

    def __init__(self, sql: str) -> None:
        tokens = tokenize(sql)
        place = next(place for place, token in enumerate(tokens) if token.kind is Kind.GROUP)
        self.body = tokens[place]
        self.options = words(tokens[place + 1 :])
        # This has each column's own tokens, by its folded name.
        self.columns: dict[str, Tokens] = {}
        self.clauses: list[Clause] = []
        for part in filter(None, split(self.body.items)):
            column = None if part[0].keyword in _TABLE_CONSTRAINTS else part[0].name
            if column is not None:
                self.columns[column] = part
            self.clauses += _clauses(part, column)

    def of_kind(self, *kinds: ClauseKind) -> list[Clause]:
        return [clause for clause in self.clauses if clause.kind in kinds]


def _clauses(tokens: Tokens, column: str | None) -> Iterator[Clause]:
    for start, token in enumerate(tokens):
        following = tokens[start + 1 : start + 3]
        grouped = [each.kind is Kind.GROUP for each in following]
        kind: ClauseKind
        match token.keyword:
            case "NOT" if words(following[:1]) == ("NULL",):
                kind, length = "NOT NULL", 2
            case "PRIMARY":
                kind, length = "PRIMARY", 2 + (grouped[1:] == [True])
            case "UNIQUE":
                kind, length = "UNIQUE", 1 + (grouped[:1] == [True])
            case "CHECK" | "DEFAULT" | "AS" if grouped[:1] == [True]:
                kind, length = token.keyword, 2
            case "COLLATE":
                kind, length = "COLLATE", 2
            case _:
                continue
        end = start + length
        for opening, taken in _SUFFIXES.items():
            end += taken * (words(tokens[end : end + len(opening)]) == opening)
        named = start > 1 and tokens[start - 2].keyword == "CONSTRAINT"
        yield Clause(kind, column, tokens[start:end], tokens[start - 1].text if named else "")


class IndexText:
    """Cuts a CREATE INDEX into its table, terms and WHERE clause."""

    def __init__(self, sql: str) -> None:
        tokens = tokenize(sql)
        place = find(tokens, "ON") + 2
        self.unique = tokens[1] if tokens[1].keyword == "UNIQUE" else None
        self.table = tokens[place - 1].name
        # The rest is the terms in their parentheses, and any WHERE clause.
        self.rest = tokens[place:]
        self.terms = [ordering(term)[0] for term in split(tokens[place].items)]
        self.where = tokens[place + 2 :]

    def with_terms(self, terms: str) -> Edit:
        """Return the edit that leaves the index these terms, and no WHERE clause."""
        return Edit(self.rest[0].start, self.rest[-1].end, f"({terms})")
