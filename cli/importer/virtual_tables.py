"""Reads a virtual table's definition, and gives the ordinary table that holds its rows instead.

Full-text tables are read from where they store their text, and not through their module, which
may need a tokenizer that only the file's own program has.
"""

from collections.abc import Callable, Sequence
from enum import Enum, auto
from itertools import count

import apsw

from quorlite.cli.common.terminal import quoted
from quorlite.cli.transfer.tables import free_rowid_name, identifiers
from quorlite.query.parse.tokens import Tokens, find, literal, split, tokenize, unquoted
from quorlite.query.parse.tokens import quoted as identifier

_FULL_TEXT = ("fts3", "fts4", "fts5")
_COORDINATE_TYPES = {"rtree": "REAL", "rtree_i32": "INTEGER"}
# These only show what other tables hold.
_WITHOUT_ROWS = ("fts4aux", "fts5vocab", "fts3tokenize", "dbstat")

_temporary_names = (f'temp."quorlite words {number}"' for number in count())


class Text(Enum):
    """Says where a full-text table has its text."""

    OWN = auto()
    EXTERNAL = auto()
    NOWHERE = auto()


class VirtualTable:
    """Describes one CREATE VIRTUAL TABLE, and the ordinary table that takes its place."""

    def __init__(self, sql: str, columns_of: Callable[[str], Sequence[str]]) -> None:
        """`columns_of` lists another table's columns, which an FTS4 table may leave unsaid."""
        tokens = tokenize(sql)
        using = find(tokens, "USING")
        self.sql = sql
        self.name = unquoted(tokens[using - 1])
        self.module = tokens[using + 1].name
        self._if_not_exists = "IF NOT EXISTS " * (find(tokens, "EXISTS") < using)
        self._options: dict[str, str] = {}
        self._arguments: list[Tokens] = []
        for argument in filter(None, split(tokens[using + 2].items if tokens[using + 2 :] else ())):
            if self._is_option(argument):
                self._options[argument[0].name] = unquoted(argument[2]) if argument[2:] else ""
            else:
                self._arguments.append(argument)
        content = self._options.get("content")
        self.text = Text.OWN if content is None else Text.EXTERNAL if content else Text.NOWHERE
        self._declared = [unquoted(each[each[0].word == "+"]) for each in self._arguments]
        if self.module == "geopoly":
            self._declared.insert(0, "_shape")
        elif not self._declared:
            self._declared = list(columns_of(content)) if content else ["content"]
        self.columns = [*self._declared, *filter(None, [self._options.get("languageid")])]
        self.rowid = free_rowid_name(self.columns) or "rowid"

    def __str__(self) -> str:
        return f"the virtual table {quoted(self.name)} ({self.module})"

    @property
    def is_full_text(self) -> bool:
        return self.module in _FULL_TEXT

    @property
    def is_readable(self) -> bool:
        """Say whether it stores rows in a form that is known here."""
        return self.is_full_text or self.module in (*_COORDINATE_TYPES, "geopoly")

    @property
    def stores_nothing(self) -> bool:
        return self.module in _WITHOUT_ROWS

    @property
    def copied_columns(self) -> list[str]:
        """Name the columns that `query` gives values for."""
        return self.columns if self.module in _COORDINATE_TYPES else [self.rowid, *self.columns]

    def shadow_tables(self) -> list[str]:
        """Name the tables that its module makes.

        SQLite itself goes by names alone, and would take a user's `docs_content` for one of them.
        """
        options, suffixes = self._options, ["node", "parent", "rowid"]
        if self.module == "fts5":
            suffixes = ["data", "idx", "config"] + ["docsize"] * (options.get("columnsize") != "0")
        elif self.is_full_text:
            sizes = self.module == "fts4" and "matchinfo" not in options
            suffixes = ["segments", "segdir", "stat"] + ["docsize"] * sizes
        if self.is_full_text and (self.text is Text.OWN or self._stores_unindexed):
            suffixes.append("content")
        return [f"{self.name}_{suffix}" for suffix in suffixes]

    def definition(self) -> str:
        """Give the CREATE TABLE of the ordinary table."""
        columns = list(map(identifier, self.columns))
        if kind := _COORDINATE_TYPES.get(self.module):
            types = ["" if each[0].word == "+" else f" {kind}" for each in self._arguments[1:]]
            columns = list(
                map("".join, zip(columns, [" INTEGER PRIMARY KEY", *types], strict=True))
            )
        return f"CREATE TABLE {self._if_not_exists}{identifier(self.name)} ({', '.join(columns)})"

    def outcome(self) -> str:
        """Say, as part of a sentence, what the ordinary table holds."""
        if not self.is_full_text:
            return "an ordinary table of that name gets its rows, without the spatial index"
        held = {
            Text.OWN: "its compressed text" if "compress" in self._options else "its text",
            Text.EXTERNAL: f"a copy of its text from {quoted(self._options.get('content', ''))}",
            Text.NOWHERE: "the words of its index, since it stored no text",
        }
        return f"an ordinary table of that name gets {held[self.text]}"

    def external_query(self) -> tuple[str, str]:
        """Give the query for text that another table has, and the column that numbers it."""
        source = identifier(self._options["content"])
        # Unless it is qualified, SQLite takes the quoted name of a missing column for a string.
        names = [self._options.get("content_rowid", "rowid"), *self.columns]
        columns = [f"{source}.{identifier(name)}" for name in names]
        return f"SELECT {', '.join(columns)} FROM {source}", columns[0]

    def query(self, file: apsw.Connection) -> str:
        """Give the query for its rows in a file, or raise what SQLite does if there is none."""
        if not self.is_full_text:
            query = f"SELECT {identifiers(self.copied_columns)} FROM {identifier(self.name)}"
        elif self.text is Text.EXTERNAL:
            query, _ = self.external_query()
        elif self.text is Text.NOWHERE:
            query = self._fts5_words(file) if self.module == "fts5" else self._fts4_words(file)
        else:
            content = self._shadow("content")
            stored = [row[1] for row in file.execute(f"PRAGMA table_info({content})")]
            query = f"SELECT {identifiers(stored[: 1 + len(self.columns)]) or '*'} FROM {content}"
        file.execute(f"{query} LIMIT 1").fetchall()
        return query

    @property
    def _stores_unindexed(self) -> bool:
        unindexed = any(each[-1].word == "UNINDEXED" for each in self._arguments)
        return unindexed and self._options.get("contentless_unindexed") == "1"

    def _is_option(self, argument: Tokens) -> bool:
        if self.module in ("fts3", "fts4") and argument[0].word == "TOKENIZE" and argument[1:]:
            return True
        return self.module in ("fts4", "fts5") and len(argument) > 1 and argument[1].word == "="

    def _shadow(self, suffix: str) -> str:
        return identifier(f"{self.name}_{suffix}")

    def _fts5_words(self, file: apsw.Connection) -> str:
        """Put each row's words back in order. An index that knows no columns fills the first."""
        index = _view_of_index(file, f"fts5vocab(main, {identifier(self.name)}, instance)")
        words = f"SELECT doc, coalesce(col, {literal(self.columns[0])}) col, offset, term"
        words += f" FROM {index}"
        if self._options.get("columnsize") != "0":
            words += f" UNION ALL SELECT id, NULL, NULL, NULL FROM {self._shadow('docsize')}"
        values = [
            f"(SELECT c{place} FROM {self._shadow('content')} WHERE id = doc)"
            if self._stores_unindexed and self._arguments[place][-1].word == "UNINDEXED"
            else f"group_concat(term, ' ' ORDER BY offset) FILTER (WHERE col = {literal(name)})"
            for place, name in enumerate(self.columns)
        ]
        return f"SELECT doc, {', '.join(values)} FROM ({words}) GROUP BY doc"

    def _fts4_words(self, file: apsw.Connection) -> str:
        """List each row's words alphabetically, since FTS4 does not tell where they stood."""
        name = identifier(self.name)
        index = _view_of_index(file, f"fts4aux(main, {name})")
        words = " UNION ALL ".join(
            f"SELECT found.docid doc, w.col, w.term FROM {index} w CROSS JOIN {name} found "
            f"WHERE w.col = {place} AND found.{identifier(column)} MATCH w.term"
            for place, column in enumerate(self._declared)
        )
        values = [
            f"group_concat(term, ' ' ORDER BY term) FILTER (WHERE col = {place})"
            for place in range(len(self.columns))
        ]
        return f"SELECT doc, {', '.join(values)} FROM ({words}) GROUP BY doc"


def _view_of_index(file: apsw.Connection, module: str) -> str:
    name = next(_temporary_names)
    file.execute(f"CREATE VIRTUAL TABLE {name} USING {module}")
    return name


def is_virtual(sql: str) -> bool:
    """Say whether a definition, as sqlite_master spells it, is that of a virtual table."""
    return sql[:21].upper() == "CREATE VIRTUAL TABLE "
