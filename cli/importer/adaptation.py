"""Adapts triggers and views to a schema whose full-text tables have become ordinary ones.

A trigger that kept a full-text index up to date goes on to keep the ordinary table so. A statement
of a trigger that searches, or that names something which was left out, is taken out of it, since
it would make every write that fires the trigger fail.
"""

from collections.abc import Iterator, Mapping
from itertools import pairwise
from typing import NamedTuple

from quorlite.cli.common.terminal import quoted
from quorlite.cli.importer.virtual_tables import Text, VirtualTable
from quorlite.cli.transfer.tables import identifiers
from quorlite.query.parse.definition_text import Edit, edited
from quorlite.query.parse.tokens import (
    Kind,
    Token,
    Tokens,
    find,
    folded,
    is_query,
    source_text,
    split,
    tokenize,
    walk,
    words,
)
from quorlite.query.parse.tokens import quoted as identifier

_AFTER_TABLES = (
    "WHERE",
    "GROUP",
    "ORDER",
    "LIMIT",
    "UNION",
    "EXCEPT",
    "INTERSECT",
    "SET",
    "SELECT",
)
_VERBS = ("INSERT", "REPLACE", "UPDATE", "DELETE", "SELECT", "VALUES", "WITH")


class Adapted(NamedTuple):
    """Holds a definition as it can be created, or None, and a part of a sentence on why."""

    sql: str | None
    change: str = ""


class Adaptation:
    """Knows which tables were full-text ones and what was left out, and rewrites SQL for that."""

    def __init__(self) -> None:
        # Both hold folded names.
        self.full_text: dict[str, VirtualTable] = {}
        self.left_out: set[str] = set()

    def replace(self, table: VirtualTable) -> None:
        """Note that an ordinary table stands in for a virtual one."""
        self.left_out.update(map(folded, table.shadow_tables()))
        if table.is_full_text:
            self.full_text[folded(table.name)] = table

    def view(self, sql: str) -> Adapted:
        tokens = tokenize(sql)
        if obstacle := self._obstacle(tokens):
            return Adapted(None, f"it {obstacle}")
        return Adapted(edited(sql, self._docids(tokens, {})))

    def trigger(self, sql: str) -> Adapted:
        tokens = tokenize(sql)
        on = find(tokens, "ON")
        starts = (p for p in range(on, len(tokens) - 1) if tokens[p].word == "BEGIN")
        begin = next((p for p in starts if tokens[p + 1].word in _VERBS), None)
        if begin is None:
            return Adapted(sql)
        table = tokens[on + 3 if tokens[on + 2].word == "." else on + 1]
        if table.name in self.left_out:
            return Adapted(None, f"it is on {quoted(table.name)}")
        if obstacle := self._obstacle(tokens[on:begin]):
            return Adapted(None, f"its WHEN {obstacle}")
        parts = split(tokens[begin + 1 :], lambda token: token.word == ";")
        steps = [part for part in parts if part and part[0].word != "END"]
        edits, removed = list(self._docids(tokens[on:begin], {})), []
        for step in steps:
            text = source_text(sql, step)
            new, obstacle = self.statement(text)
            if new is None:
                removed.append(obstacle)
                edits.append(Edit(step[0].start, tokens[tokens.index(step[-1]) + 1].end, ""))
            elif new != text:
                edits.append(Edit(step[0].start, step[-1].end, new))
        if removed and len(removed) == len(steps):
            return Adapted(None, f"it {removed[0]}")
        if removed:
            return Adapted(edited(sql, edits), f"has lost each statement that {removed[0]}")
        change = "now keeps an ordinary table up to date, in place of a full-text index"
        return Adapted(edited(sql, edits), change if edits else "")

    def statement(self, sql: str) -> Adapted:
        """Adapt one statement of a trigger."""
        tokens = tokenize(sql)
        if command := self.command(sql):
            return command
        if obstacle := self._obstacle(tokens):
            return Adapted(None, obstacle)
        edits = list(self._docids(tokens, {}))
        # An index may be given a rowid that it has already, where a table would refuse the write.
        if words(tokens[:2]) == ("INSERT", "INTO") and tokens[2].name in self.full_text:
            edits.append(Edit(tokens[0].end, tokens[0].end, " OR REPLACE"))
        return Adapted(edited(sql, edits))

    def command(self, sql: str) -> Adapted | None:
        """Translate an INSERT that is a command to a full-text index, or else return None."""
        tokens = [token for token in tokenize(sql) if token.word != ";"]
        target = tokens[find(tokens, "INTO") + 1 :]
        if len(target) < 4 or not (table := self.full_text.get(target[0].name)):
            return None
        columns, source = [token.name for token in target[1].items[::2]], target[2:]
        if target[0].name not in columns:
            return None
        name = identifier(table.name)
        commands = {token.name for token in walk(source) if token.kind is Kind.STRING}
        if "delete" in commands and "rowid" in columns and not self._obstacle(source):
            place = columns.index("rowid")
            if words(source) == ("VALUES", "") and place < len(values := split(source[1].items)):
                return Adapted(
                    f"DELETE FROM {name} WHERE rowid = {source_text(sql, values[place])}"
                )
            given = f"given ({identifiers(columns)}) AS ({source_text(sql, source)})"
            return Adapted(
                f"DELETE FROM {name} WHERE rowid IN (WITH {given} SELECT rowid FROM given)"
            )
        if "delete-all" in commands:
            return Adapted(f"DELETE FROM {name}")
        if "rebuild" in commands and table.text is Text.EXTERNAL:
            fill = f"INSERT INTO {name} ({identifiers(table.copied_columns)})"
            return Adapted(f"DELETE FROM {name}; {fill} {table.external_query()[0]}")
        return Adapted(None, f"tunes the full-text index of {quoted(table.name)}")

    def _obstacle(self, tokens: Tokens) -> str | None:
        """Say, after the word "it", why these tokens cannot work any longer."""
        mentions = list(_tables_in(tokens))
        for name, _ in mentions:
            if name.name in self.left_out:
                return f"uses {quoted(name.name)}, which is left out"
        tables, every = {name for name, _ in mentions}, list(walk(tokens))
        for name, rest in mentions:
            if name.name not in self.full_text:
                continue
            # A search is a MATCH, a call of the table, or a use of the column that has its name.
            as_column = any(
                token.is_name and token.name == name.name and token not in tables
                for token, after in pairwise([*every, name])
                if after.word != "."
            )
            called = (
                rest and rest[0].kind is Kind.GROUP and every[every.index(name) - 1].word != "INTO"
            )
            if as_column or called or any(token.keyword == "MATCH" for token in every):
                return f"searches {quoted(self.full_text[name.name].name)}"
        return None

    def _docids(self, tokens: Tokens, outer: Mapping[str, str]) -> Iterator[Edit]:
        """Respell `docid`, which is the name that FTS3 and FTS4 give to the rowid.

        `outer` maps the enclosing query's names for such tables to their rowids, and has the one
        that an unqualified `docid` means under the empty name.
        """
        scope, listed = dict(outer), None
        mentions = list(_tables_in(tokens, nested=False))
        read = [each for each in mentions if tokens[tokens.index(each[0]) - 1].word != "INTO"]
        if read:
            scope.pop("", None)
        for mention in mentions:
            name, rest = mention
            if not (table := self.full_text.get(name.name)) or table.module == "fts5":
                continue
            if mention not in read:
                listed = rest[0] if rest else None
                continue
            alias = next((t for t in rest[: 1 + (words(rest[:1]) == ("AS",))] if t.is_name), name)
            scope[alias.name] = table.rowid
            scope[""] = f"{alias.text}.{table.rowid}" if len(read) > 1 else table.rowid
        clause = ""
        for place, token in enumerate(tokens):
            clause = token.keyword if token.keyword in (*_AFTER_TABLES, "FROM") else clause
            yield from self._docids(token.items, {"": "rowid"} if token is listed else scope)
            if token.is_name and token.name == "docid":
                qualified = place > 1 and tokens[place - 1].word == "."
                if rowid := scope.get(tokens[place - 2].name if qualified else ""):
                    before = tokens[place - 1 - 2 * qualified].word
                    is_result = clause == "SELECT" and before in ("SELECT", "DISTINCT", ",")
                    ends = words(tokens[place + 1 : place + 2]) in ((",",), ("FROM",))
                    yield Edit(token.start, token.end, rowid + " AS docid" * (is_result and ends))


def _tables_in(tokens: Tokens, nested: bool = True) -> Iterator[tuple[Token, Tokens]]:
    """Yield each token that names a table, with the two tokens after it."""
    listing = expected = False
    for place, token in enumerate(tokens):
        after = tokens[place + 1 : place + 3]
        if token.items and nested:
            joined = expected and not is_query(token) and tokens[place - 1].keyword != "IN"
            yield from _tables_in([*tokenize("FROM"), *token.items] if joined else token.items)
        # A table's name may follow the OR clause of an UPDATE, and the name of its schema.
        if expected and (
            {token.word, tokens[place - 1].word} & {"OR"} or "." in (token.word, *words(after[:1]))
        ):
            continue
        if expected and (token.is_name or token.kind is Kind.STRING):
            yield token, after
        listing = token.keyword == "FROM" or (listing and token.keyword not in _AFTER_TABLES)
        expected = token.keyword in ("FROM", "JOIN", "INTO", "UPDATE", "IN") or (
            listing and token.word == ","
        )
