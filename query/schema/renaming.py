"""Rewrites SQL that names objects of several databases, for a SQLite that has them all in one.

An object of `main` keeps its name there. Any other gets a flat name, which has its database's alias
in it. Result columns keep the names that the original text would give them.
"""

import re
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple
from urllib.parse import unquote

from quorlite.query.parse.definition_text import Edit, edited
from quorlite.query.parse.table_names import Column, Mention, Name, Source, TableNames
from quorlite.query.parse.tokens import Token, folded, quoted, source_text, unquoted
from quorlite.query.schema.model import Relation

MAIN, TEMP = "main", "temp"
FLAT_PREFIX = "quorlite "
_AMBIGUOUS = f"{FLAT_PREFIX}in doubt "


class _Ambiguous(Exception):
    """Means that a column's qualifier fits tables of two databases."""


class Meaning(NamedTuple):
    """Says what a mention stands for."""

    # This is the folded alias of its database.
    database: str
    # This SQL takes its place, unless it keeps its name.
    sql: str | None = None
    relation: Relation | None = None


# Such a function returns None for a mention that is to be left as it is.
Resolve = Callable[[Mention], Meaning | None]


def flat_name(database: str, name: str) -> str:
    """Name an object in the combined schema. The first colon ends the alias, so no two are alike.

    SQLite cannot find the columns of a join in parentheses if a table's name has a dot.
    """
    alias = database.replace("%", "%25").replace(".", "%2e").replace(":", "%3a")
    return name if database == MAIN else f"{FLAT_PREFIX}{alias}:{name}"


def own_name(flat: str) -> tuple[str, str]:
    """Return the alias of the database that a flat name is of, and the object's name in that."""
    if not flat.startswith(FLAT_PREFIX):
        return MAIN, flat
    alias, _, name = flat.removeprefix(FLAT_PREFIX).partition(":")
    return unquote(alias), name


def flat_sql(database: str, name: Token) -> str | None:
    """Spell the flat name of what a token names, or return None if that is its own name."""
    return None if database == MAIN else quoted(flat_name(database, unquoted(name)))


def without_flat_names(message: str, databases: Iterable[str]) -> str:
    """Put an error's message in the words of a SQLite that has the databases apart."""
    for database in databases:
        flat = re.escape(flat_name(database, ""))
        if database != MAIN:
            missing = rf"(?<=no such table: )(main\.)?{flat}"
            message = re.sub(missing, f"{database}.".replace("\\", r"\\"), message)
            message = re.sub(flat, "", message)
    return message.replace(f"no such column: {_AMBIGUOUS}", "ambiguous column name: ")


def renamed(
    sql: str, names: TableNames, resolve: Resolve, qualifier: str, more: Iterable[Edit] = ()
) -> str:
    """Replace the mentions in some SQL, and the qualifiers of their columns.

    A name that stays has `qualifier` in the place of any database's that it had.
    """
    meanings = {mention: resolve(mention) for mention in names.mentions}
    edits = list(more)
    for mention, meaning in meanings.items():
        edits += _of_mention(mention, meaning, qualifier) if meaning else ()
    by_label: dict[str, list[Source]] = {}
    for each in names.sources:
        by_label.setdefault(each.label, []).append(each)
    for column in names.columns:
        try:
            source = _source_of(column, by_label.get(column.table.token.name, []), meanings)
        except _Ambiguous:
            # A view may have such a column, and fails only when it is used.
            unknown = quoted(_AMBIGUOUS + unquoted(column.table.token))
            edits.append(Edit(column.table.start, column.table.token.end, f" {unknown}"))
            continue
        if source and source.mention and (meaning := meanings[source.mention]):
            keeps_label = source.is_alias or _is_function(meaning)
            if meaning.sql and not keeps_label:
                edits.append(Edit(column.table.start, column.table.token.end, f" {meaning.sql}"))
            else:
                is_bare = bool(meaning.sql) or column.name == "*"
                edits += _requalified(column.table, "" if is_bare else qualifier)
    edits = [edit for edit in edits if folded(sql[edit.start : edit.end]) != edit.text]
    for result in names.unnamed_results if edits else ():
        start, end = result[0].start, result[-1].end
        if any(start <= edit.start < edit.end <= end for edit in edits):
            edits.append(Edit(end, end, f" AS {quoted(source_text(sql, result))} "))
    return edited(sql, edits)


def _is_function(meaning: Meaning) -> bool:
    return meaning.sql is not None and not meaning.sql.startswith(f'"{FLAT_PREFIX}')


def _of_mention(mention: Mention, meaning: Meaning, qualifier: str) -> Iterator[Edit]:
    name = mention.name
    if not meaning.sql:
        yield from _requalified(name, f"{MAIN}." if mention.has_namesake else qualifier)
        return
    yield Edit(name.start, name.token.end, f" {meaning.sql} ")
    if _is_function(meaning) and mention.takes_alias:
        end = (mention.arguments or name.token).end
        yield Edit(end, end, f" AS {name.token.text} ")
    if mention.index:
        yield Edit(
            mention.index.start, mention.index.end, f" {flat_sql(meaning.database, mention.index)}"
        )


def _requalified(name: Name, qualifier: str) -> list[Edit]:
    if name.database is None:
        return []
    # A quoted name may follow a keyword with no space between them.
    space = " " * (not name.database.word)
    return [Edit(name.start, name.token.start, space + qualifier)]


def _source_of(
    column: Column, sources: list[Source], meanings: dict[Mention, Meaning | None]
) -> Source | None:
    """Choose among the sources that have a column's qualifier, from the innermost query outward."""

    def meaning_of(source: Source) -> Meaning | None:
        return meanings[source.mention] if source.mention else None

    def may_have_column(source: Source) -> bool:
        relation = meaning.relation if (meaning := meaning_of(source)) else None
        return relation is None or column.name == "*" or column.name in relation.by_name

    if database := column.table.database:
        sources = [s for s in sources if (m := meaning_of(s)) and m.database == database.name]
    visible = [s for s in sources if column.nesting[: len(s.nesting)] == s.nesting] or sources
    visible = list(filter(may_have_column, visible)) or visible
    depth = max((len(source.nesting) for source in visible), default=0)
    nearest = [source for source in visible if len(source.nesting) == depth]
    tables = {m.database for s in nearest if not s.is_alias and (m := meaning_of(s))}
    if len(tables) > 1 and len({source.nesting for source in nearest}) == 1:
        raise _Ambiguous
    return nearest[-1] if nearest else None
