"""Cuts a statement that SQLite has accepted into its clauses.

Expressions stay runs of tokens. Anything that is not recognised raises `UnrecognizedSyntax`, and
the statement then runs on whole tables, which is always right.
"""

from dataclasses import dataclass, field

from quorlite.query.parse.tokens import (
    JOIN_WORDS,
    Kind,
    Token,
    Tokens,
    find,
    split,
    unwrapped,
    words,
)

COMPOUNDS = ("UNION", "INTERSECT", "EXCEPT")
_CLAUSES = ("FROM", "WHERE", "GROUP", "HAVING", "ORDER", "LIMIT", "SET", "RETURNING")


class UnrecognizedSyntax(Exception):
    """Means that a statement is valid, but has a form that cannot be analysed."""


@dataclass(eq=False)
class FromItem:
    """Holds one item of a FROM clause (a name, a call or a parenthesis) and how it is joined."""

    join: frozenset[str]
    name: str = ""
    alias: str = ""
    group: Token | None = None
    on: Tokens = ()
    using: list[str] = field(default_factory=list)
    # These tokens give the name, with any schema before it.
    named_by: Tokens = ()
    is_aliased: bool = False


@dataclass(eq=False)
class Select:
    """Holds one SELECT of a compound. An UPDATE or a DELETE is seen as one over its target."""

    distinct: bool = False
    items: list[Tokens] = field(default_factory=list)
    sources: list[FromItem] = field(default_factory=list)
    clauses: dict[str, Tokens] = field(default_factory=dict)


@dataclass(eq=False)
class Query:
    """Holds a query's common tables by name, and the SELECTs of its compound."""

    common_tables: dict[str, Tokens]
    selects: list[Select]


@dataclass(eq=False)
class Insert:
    """Holds the parts of an INSERT. `tail` has any ON CONFLICT and RETURNING clauses."""

    target: str
    # The head ends with the target's name or alias.
    head: Tokens
    columns: Token | None
    # The source is empty for DEFAULT VALUES.
    source: Tokens
    tail: Tokens


def take_with(tokens: Tokens) -> tuple[dict[str, Tokens], Tokens]:
    """Split off a WITH clause. Return each common table's tokens by name, and what follows."""
    definitions: dict[str, Tokens] = {}
    if not tokens or tokens[0].word != "WITH":
        return definitions, tokens
    place = 2 if tokens[1].word == "RECURSIVE" else 1
    while True:
        start = place
        while tokens[place].keyword != "AS":
            place += 1
        while tokens[place].kind is not Kind.GROUP:
            place += 1
        definitions[tokens[start].name] = tokens[start : place + 1]
        if tokens[place + 1].keyword != ",":
            return definitions, tokens[place + 1 :]
        place += 2


def parse_query(tokens: Tokens) -> Query:
    common_tables, tokens = take_with(tokens)
    return Query(common_tables, [_select(arm) for arm in arms(tokens)])


def arms(tokens: Tokens) -> list[Tokens]:
    """Return the SELECTs of a compound."""
    runs = split(tokens, lambda token: token.keyword in COMPOUNDS)
    return [run[run[0].keyword == "ALL" :] for run in runs]


def _select(tokens: Tokens) -> Select:
    if tokens[0].keyword == "VALUES":
        return Select(clauses={"VALUES": tokens[1:]})
    if tokens[0].keyword != "SELECT":
        raise UnrecognizedSyntax("a query is neither SELECT nor VALUES")
    items, clauses = _clauses(tokens[2 if tokens[1].keyword in ("DISTINCT", "ALL") else 1 :])
    sources = parse_sources(clauses.pop("FROM", ()))
    return Select(tokens[1].keyword == "DISTINCT", split(items), sources, clauses)


def parse_change(tokens: Tokens) -> Select:
    """Parse an UPDATE or a DELETE, from its verb on, as a SELECT over its target."""
    target, clauses = _clauses(tokens[change_target_start(tokens, 0) :])
    sources = parse_sources(target) + parse_sources(clauses.pop("FROM", ()))
    return Select(sources=sources, clauses=clauses)


def change_target_start(tokens: Tokens, verb_place: int) -> int:
    """Give the place at which an UPDATE or a DELETE begins to name its table."""
    verb, following = tokens[verb_place : verb_place + 2]
    return verb_place + (3 if following.keyword == "OR" else 2 if verb.word == "DELETE" else 1)


def change_target(tokens: Tokens, verb_place: int) -> tuple[int, str, int]:
    """Give the end of an UPDATE's or a DELETE's target, its alias, and its index hint's start."""
    start = change_target_start(tokens, verb_place)
    end = find(tokens, "SET")
    hint = start + find(tokens[start:end], "NOT")
    if words(tokens[start:end][-3:-1]) == ("INDEXED", "BY"):
        hint = end - 3
    return end, tokens[hint - 1].name, hint


def parse_insert(tokens: Tokens, verb_place: int) -> Insert:
    place = verb_place + find(tokens[verb_place:], "INTO") + 1
    place += 2 if tokens[place + 1].keyword == "." else 0
    target = tokens[place].name
    place += 3 if tokens[place + 1].keyword == "AS" else 1
    columns = tokens[place] if tokens[place].kind is Kind.GROUP else None
    rest = tokens[place + bool(columns) :]
    end = find(rest, "RETURNING")
    for upsert in (p for p in range(end - 2) if rest[p].keyword == "ON"):
        opening = rest[upsert + 2]
        if rest[upsert + 1].word == "CONFLICT" and (opening.items or opening.word == "DO"):
            end = upsert
            break
    source = () if rest[0].keyword == "DEFAULT" else rest[:end]
    return Insert(target, tokens[:place], columns, source, rest[end:])


def _clauses(tokens: Tokens) -> tuple[Tokens, dict[str, Tokens]]:
    """Return what comes before the first clause, and each clause without its keywords."""
    first: list[Token] = []
    current = first
    clauses: dict[str, Tokens] = {}
    for place, token in enumerate(tokens):
        opens = token.keyword in _CLAUSES
        if token.word == "FROM":
            opens = place == 0 or tokens[place - 1].keyword != "DISTINCT"
        elif token.word == "WINDOW":
            following = tokens[place + 1 : place + 3]
            opens = len(following) == 2 and following[0].is_name and following[1].word == "AS"
        if opens:
            if token.word in clauses:
                raise UnrecognizedSyntax("a clause comes twice")
            current = clauses[token.word] = []
        elif token.keyword != "BY" or current:
            current.append(token)
    return first, clauses


def parse_sources(tokens: Tokens) -> list[FromItem]:
    """Cut a FROM clause into its items."""
    sources = []
    join: frozenset[str] = frozenset()
    for run in split(tokens, lambda token: token.keyword in (",", "JOIN")):
        end = len(run)
        while run[end - 1].keyword in JOIN_WORDS:
            end -= 1
        sources.append(_source(run[:end], join))
        join = frozenset(words(run[end:]))
    return sources


def _source(tokens: Tokens, join: frozenset[str]) -> FromItem:
    source = FromItem(join)
    place = find(tokens, "ON", "USING")
    if place < len(tokens) and tokens[place].keyword == "ON":
        source.on = tokens[place + 1 :]
    elif place < len(tokens):
        source.using = [name[0].name for name in split(tokens[place + 1].items)]
    rest = list(tokens[:place])
    if words(rest[-2:]) == ("NOT", "INDEXED"):
        del rest[-2:]
    elif words(rest[-3:-1]) == ("INDEXED", "BY"):
        del rest[-3:]
    if rest[0].kind is not Kind.GROUP:
        length = 3 if len(rest) > 2 and rest[1].keyword == "." else 1
        source.named_by, rest = rest[:length], rest[length:]
        source.name = source.alias = source.named_by[-1].name
    if rest and rest[0].kind is Kind.GROUP:
        source.group = rest.pop(0)
    if rest and rest[0].keyword == "AS":
        del rest[0]
    if len(rest) > 1:
        raise UnrecognizedSyntax("a table is followed by more than an alias")
    source.alias, source.is_aliased = rest[0].name if rest else source.alias, bool(rest)
    return source


def conjuncts(tokens: Tokens) -> list[Tokens]:
    """Return the terms that must all be true for a condition to be true."""
    tokens = unwrapped(tokens)
    terms: list[list[Token]] = [[]]
    cases = betweens = 0
    for token in tokens:
        cases += (token.keyword == "CASE") - (token.keyword == "END")
        if cases == 0 and token.keyword == "OR":
            return [tokens]
        if cases == 0 and token.keyword == "AND" and not betweens:
            terms.append([])
            continue
        if cases == 0:
            betweens += (token.keyword == "BETWEEN") - (token.keyword == "AND")
        terms[-1].append(token)
    if len(terms) == 1:
        return [tokens] if tokens else []
    return [part for term in terms for part in conjuncts(term)]


def aliased(item: Tokens) -> tuple[Tokens, str | None]:
    """Split a result column into its expression and its alias."""
    if len(item) > 2 and item[-2].keyword == "AS":
        return item[:-2], item[-1].name
    last = item[-1]
    keywords = [token.keyword for token in item]
    spare = last.keyword in ("ASC", "DESC", "OFFSET") or (
        last.keyword == "END" and keywords.count("END") > keywords.count("CASE")
    )
    if (
        len(item) > 1
        and item[-2].ends_operand
        and (last.is_name or last.kind is Kind.STRING or spare)
    ):
        return item[:-1], last.name
    return item, None


def ordering(term: Tokens) -> tuple[Tokens, str]:
    """Split an ORDER BY term into its expression and the words that say how to sort by it."""
    end = len(term)
    if end > 2 and words(term[-2:]) in (("NULLS", "FIRST"), ("NULLS", "LAST")):
        end -= 2
    if term[end - 1].keyword in ("ASC", "DESC"):
        end -= 1
    return term[:end], " ".join(words(term[end:]))
