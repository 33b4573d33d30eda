"""Finds where a statement names tables, views and indexes, so that the names can be replaced.

It needs no schema, and accepts any tokens. What it makes of a statement with a syntax error does
not matter, since SQLite then refuses that.
"""

from dataclasses import dataclass, field
from itertools import count
from typing import Literal, NamedTuple

from quorlite.query.parse.syntax import COMPOUNDS, aliased
from quorlite.query.parse.tokens import Kind, Token, Tokens, find, is_query, split, unwrapped, words

# This lists the queries that a token is in, from the outermost. It can use the tables of them all.
Nesting = tuple[int, ...]

_KINDS = ("TABLE", "VIEW", "INDEX", "TRIGGER")
_CLAUSES = (*COMPOUNDS, "WHERE", "GROUP", "HAVING", "ORDER", "LIMIT", "RETURNING", ";")


class Name(NamedTuple):
    """Holds an object's name, and that of its database if the statement gives one."""

    database: Token | None
    token: Token

    @property
    def start(self) -> int:
        return (self.database or self.token).start


@dataclass(eq=False)
class Mention:
    """Describes one place at which a table or a view is named."""

    name: Name
    role: Literal["read", "write", "define"]
    # A table-valued function has these.
    arguments: Token | None = None
    # This is true if a common table has its name, so that it needs its qualifier.
    has_namesake: bool = False
    # An INDEXED BY names this.
    index: Token | None = None
    # This is true if it is in a FROM and has no alias, so that it can be given one.
    takes_alias: bool = False


class Source(NamedTuple):
    """Holds a name by which a query can qualify columns. A subquery's has no mention."""

    label: str
    nesting: Nesting
    mention: Mention | None
    is_alias: bool


class Column(NamedTuple):
    """Holds a column's name, or a star, that is qualified by a table."""

    table: Name
    name: str
    nesting: Nesting


class Subject(NamedTuple):
    """Names what a CREATE, DROP or ALTER is about, and for an index or a trigger its table."""

    kind: str
    name: Name
    table: Name | None
    # The rest of the statement begins at this place among its tokens.
    end: int


def name_at(tokens: Tokens, place: int) -> tuple[Name, int] | None:
    """Return the name that starts at a place, if one does, and the place after it."""
    if not _is_name(tokens, place):
        return None
    if words(tokens[place + 1 : place + 2]) == (".",) and _is_name(tokens, place + 2):
        return Name(tokens[place], tokens[place + 2]), place + 3
    return Name(None, tokens[place]), place + 1


def subject_of(tokens: Tokens) -> Subject | None:
    """Read the start of a CREATE, DROP or ALTER."""
    place = next((n for n, token in enumerate(tokens[:3]) if token.word in _KINDS), None)
    if place is None or tokens[0].word not in ("CREATE", "DROP", "ALTER"):
        return None
    kind, place = tokens[place].word.lower(), place + 1
    for condition in (("IF", "NOT", "EXISTS"), ("IF", "EXISTS")):
        place += len(condition) * (words(tokens[place : place + len(condition)]) == condition)
    if not (named := name_at(tokens, place)):
        return None
    is_on_table = tokens[0].word == "CREATE" and kind in ("index", "trigger")
    if is_on_table and (table := name_at(tokens, find(tokens, "ON") + 1)):
        return Subject(kind, named[0], *table)
    return Subject(kind, named[0], None, named[1])


@dataclass
class TableNames:
    """Lists the mentions in a statement, and the columns and results that depend on them."""

    mentions: list[Mention] = field(default_factory=list)
    sources: list[Source] = field(default_factory=list)
    columns: list[Column] = field(default_factory=list)
    # SQLite calls each of these result columns by its text.
    unnamed_results: list[Tokens] = field(default_factory=list)


def names_in_query(tokens: Tokens) -> TableNames:
    """Go through a query or a write."""
    reader = _Reader()
    reader.read(tokens, (), frozenset())
    return reader.found


def names_in_definition(tokens: Tokens, subject: Subject) -> TableNames:
    """Go through a CREATE or an ALTER. An index or a trigger is not among its own mentions."""
    reader = _Reader()
    own = Mention(subject.table or subject.name, "define")
    reader.found.mentions.append(own)
    if subject.kind in ("table", "index"):
        reader.found.sources.append(Source(own.name.token.name, (), own, False))
    reader.read(tokens[subject.end :], (-1,), frozenset())
    return reader.found


class _Reader:
    def __init__(self) -> None:
        self.found = TableNames()
        self._numbers = count()

    def read(
        self, tokens: Tokens, outer: Nesting, common: frozenset[str], around: Nesting | None = None
    ) -> None:
        """Go through one level of parentheses. With `around`, they hold the joins of a FROM.

        A subquery in a FROM is nested in `around`, since it cannot use the tables beside it.
        """
        in_from = around is not None
        statement = nesting = outer if in_from else (*outer, next(self._numbers))
        around, inherited, place = outer if around is None else around, common, 0
        if in_from:
            place = self._source(tokens, 0, nesting, around, common)
        while place < len(tokens):
            token, before = tokens[place], tokens[place - 1].word if place else ""
            word, place = token.word, place + 1
            if token.items:
                self.read(token.items, nesting, common)
            elif words(tokens[place : place + 1]) == (".",):
                place = self._column(tokens, place - 1, nesting)
            elif word == "WITH":
                common |= _common_tables(tokens, place)
            elif word == "SELECT":
                nesting, around, in_from = (*statement, next(self._numbers)), statement, False
                start = place + (words(tokens[place : place + 1]) in _QUANTIFIERS)
                self._results(tokens, start, is_nested=bool(outer))
            elif (word == "FROM" and before == "DELETE") or word == "INTO":
                place = self._target(tokens, place, statement)
            elif word == "UPDATE" and before != "ON":
                place += 2 * (words(tokens[place : place + 1]) == ("OR",))
                place = self._target(tokens, place, statement)
            elif (word == "FROM" and before != "DISTINCT") or (in_from and word in (",", "JOIN")):
                place, in_from = self._source(tokens, place, nesting, around, common), True
            elif word in ("IN", "REFERENCES") and (named := name_at(tokens, place)):
                name, place = named
                if word == "REFERENCES":
                    self.found.mentions.append(Mention(name, "define"))
                elif name.database or name.token.name not in common:
                    self.found.mentions.append(
                        Mention(name, "read", _group_at(tokens, place), name.token.name in common)
                    )
            elif word == ";":
                statement = nesting = (*outer, next(self._numbers))
                around, common, in_from = outer, inherited, False
            elif word == "RETURNING" or _begins_upsert(tokens, place - 1):
                nesting, in_from = statement, False
                if word == "RETURNING":
                    self._results(tokens, place, is_nested=False)
            elif _begins_clause(tokens, place - 1):
                in_from = False

    def _source(
        self, tokens: Tokens, place: int, nesting: Nesting, around: Nesting, common: frozenset[str]
    ) -> int:
        """Read one item of a FROM, and return the place after its alias."""
        mention, label = None, ""
        if group := _group_at(tokens, place):
            place += 1
            if is_query(group):
                self.read(group.items, around, common)
            else:
                self.read(group.items, nesting, common, around)
        elif named := name_at(tokens, place):
            (name, place), label = named, named[0].token.name
            if arguments := _group_at(tokens, place):
                self.read(arguments.items, nesting, common)
                place += 1
            if name.database or label not in common:
                self.found.mentions.append(
                    mention := Mention(name, "read", arguments, label in common)
                )
        return self._labelled(tokens, place, Source(label, nesting, mention, False), bare=True)

    def _target(self, tokens: Tokens, place: int, nesting: Nesting) -> int:
        """Read the table that a write changes. A common table never hides it."""
        if not (named := name_at(tokens, place)):
            return place
        self.found.mentions.append(mention := Mention(named[0], "write"))
        source = Source(named[0].token.name, nesting, mention, False)
        return self._labelled(tokens, named[1], source, bare=False)

    def _labelled(self, tokens: Tokens, place: int, source: Source, bare: bool) -> int:
        """Record a source with any alias and index that follow it. A `bare` alias needs no AS."""
        has_as = words(tokens[place : place + 1]) == ("AS",)
        place += has_as
        is_hint = words(tokens[place : place + 2]) == ("INDEXED", "BY")
        may_be_alias = has_as or (bare and not is_hint and not _begins_clause(tokens, place))
        if may_be_alias and _is_name(tokens, place):
            source, place = source._replace(label=tokens[place].name, is_alias=True), place + 1
        self.found.sources.append(source)
        if source.mention:
            source.mention.takes_alias = bare and not source.is_alias
            if words(tokens[place : place + 2]) == ("INDEXED", "BY") and tokens[place + 2 :]:
                source.mention.index = tokens[place + 2]
        return place

    def _column(self, tokens: Tokens, place: int, nesting: Nesting) -> int:
        """Read a qualified column, and return the place after it."""
        has_database = words(tokens[place + 3 : place + 4]) == (".",)
        end = place + (5 if has_database else 3)
        if end <= len(tokens):
            table = Name(tokens[place] if has_database else None, tokens[end - 3])
            self.found.columns.append(Column(table, tokens[end - 1].name, nesting))
        return end

    def _results(self, tokens: Tokens, start: int, is_nested: bool) -> None:
        end = start
        while end < len(tokens) and not _ends_results(tokens, end):
            end += 1
        results = split(tokens[start:end])
        self.found.unnamed_results += (r for r in results if _is_called_by_its_text(r, is_nested))


_QUANTIFIERS = (("DISTINCT",), ("ALL",))


def _is_name(tokens: Tokens, place: int) -> bool:
    return place < len(tokens) and (tokens[place].is_name or tokens[place].kind is Kind.STRING)


def _group_at(tokens: Tokens, place: int) -> Token | None:
    return tokens[place] if place < len(tokens) and tokens[place].kind is Kind.GROUP else None


def _begins_clause(tokens: Tokens, place: int) -> bool:
    """Say whether the token at a place ends a FROM."""
    following = words(tokens[place : place + 3])
    return bool(following) and (following[0] in _CLAUSES or following[::2] == ("WINDOW", "AS"))


def _begins_upsert(tokens: Tokens, place: int) -> bool:
    return words(tokens[place : place + 2]) == ("ON", "CONFLICT") and bool(
        _group_at(tokens, place + 2) or words(tokens[place + 2 : place + 3]) == ("DO",)
    )


def _ends_results(tokens: Tokens, place: int) -> bool:
    if tokens[place].word == "FROM":
        return tokens[place - 1].word != "DISTINCT"
    return _begins_clause(tokens, place) or tokens[place].word == "ON"


def _is_called_by_its_text(result: Tokens, is_nested: bool) -> bool:
    """Say whether a result has no alias, and is more than a column or a star."""
    core = unwrapped(result)
    while is_nested and words(core[-2:-1]) == ("COLLATE",):
        core = unwrapped(core[:-2])
    is_column = len(core) % 2 == 1 and set(words(core[1::2])) <= {"."} and not core[0].items
    if not core or is_column:
        return False
    return aliased(result)[1] is None or result[-2].word == "OVER"


def _common_tables(tokens: Tokens, place: int) -> set[str]:
    """Return the names that a WITH defines. `place` is just after that word."""
    names: set[str] = set()
    place += words(tokens[place : place + 1]) == ("RECURSIVE",)
    while _is_name(tokens, place):
        body = place + 1 + bool(_group_at(tokens, place + 1))
        if words(tokens[body : body + 1]) != ("AS",):
            break
        body += 1
        for word in ("NOT", "MATERIALIZED"):
            body += words(tokens[body : body + 1]) == (word,)
        if not _group_at(tokens, body):
            break
        names.add(tokens[place].name)
        if words(tokens[body + 1 : body + 2]) != (",",):
            break
        place = body + 2
    return names
