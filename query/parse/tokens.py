"""Nests the tokens of a statement by their parentheses, and tells keywords from names.

The tokens come from `protocol/sql_lexer.py`. Nothing here changes or judges the text.
"""

from collections.abc import Callable, Iterator, Sequence
from enum import Enum

from quorlite.protocol import limits
from quorlite.protocol.errors import TooLarge
from quorlite.protocol.sql_lexer import TOKEN


class Kind(Enum):
    """Says what sort of text a token is. A `GROUP` is a pair of parentheses with its contents."""

    BLOB = "blob"
    STRING = "string"
    QUOTED = "quoted"
    NUMBER = "number"
    PARAMETER = "parameter"
    WORD = "word"
    SYMBOL = "symbol"
    GROUP = "group"


_KINDS = {kind.value: kind for kind in Kind}
_ASCII_LOWER = {code: code + 32 for code in range(ord("A"), ord("Z") + 1)}


def word_set(text: str) -> frozenset[str]:
    return frozenset(text.split())


_RESERVED = word_set("""
    ADD ALL ALTER AND AS AUTOINCREMENT BETWEEN CASE CHECK COLLATE COMMIT CONSTRAINT CREATE
    DEFAULT DEFERRABLE DELETE DISTINCT DROP ELSE ESCAPE EXCEPT EXISTS FOREIGN FROM GROUP HAVING
    IN INDEX INSERT INTERSECT INTO IS ISNULL JOIN LIMIT NOT NOTHING NOTNULL NULL ON OR ORDER
    PRIMARY REFERENCES RETURNING SELECT SET TABLE THEN TO TRANSACTION UNION UNIQUE UPDATE USING
    VALUES WHEN WHERE
""")
JOIN_WORDS = frozenset({"NATURAL", "LEFT", "RIGHT", "FULL", "INNER", "CROSS", "OUTER"})
# SQLite lets these be names as well. They are keywords only where an operand has just ended.
_AFTER_OPERAND = JOIN_WORDS | {"END", "LIKE", "GLOB", "MATCH", "REGEXP", "OFFSET", "ASC", "DESC"}
_CLOSING = frozenset({"NULL", "END", "ISNULL", "NOTNULL", "ASC", "DESC"})


def folded(name: str) -> str:
    """Return a name with its ASCII letters in lower case, which is how SQLite compares names."""
    return name.translate(_ASCII_LOWER)


def quoted(name: str) -> str:
    """Write a name as a quoted SQL identifier."""
    return '"' + name.replace('"', '""') + '"'


def literal(text: str) -> str:
    """Write text as a SQL string."""
    return "'" + text.replace("'", "''") + "'"


class Token:
    """Holds one token, or one group in parentheses, and its place in the statement's text."""

    __slots__ = ("end", "items", "keyword", "kind", "number", "start", "text", "word")

    def __init__(self, kind: Kind, text: str, start: int = 0) -> None:
        self.kind = kind
        self.text = text
        self.start = start
        self.end = start + len(text)
        # `word` is a bare word in capitals, or a symbol. So is `keyword`, but not for a name.
        self.word = self.keyword = ""
        # A group has its contents in `items`, and a parameter has its `number`, counted from 1.
        self.items: Sequence[Token] = ()
        self.number = 0

    @property
    def is_name(self) -> bool:
        return self.kind is Kind.QUOTED or (self.kind is Kind.WORD and not self.keyword)

    @property
    def name(self) -> str:
        """Return the name that the token spells, unquoted and folded.

        SQLite takes a string for a name in many places.
        """
        is_quoted = self.kind is Kind.QUOTED or self.kind is Kind.STRING
        return folded(unquoted(self) if is_quoted else self.text)

    @property
    def ends_operand(self) -> bool:
        """Say whether an operand can end with this token, so that an operator may follow."""
        return not self.keyword or self.keyword in _CLOSING


Tokens = Sequence[Token]


def unquoted(name: Token) -> str:
    """Return the name that a token spells, in the case in which it is written."""
    if name.kind not in (Kind.QUOTED, Kind.STRING):
        return name.text
    mark, inside = name.text[0], name.text[1:-1]
    return inside if mark == "[" else inside.replace(mark * 2, mark)


def tokenize(text: str) -> list[Token]:
    """Return a statement's top-level tokens, or raise `TooLarge` if it is past a limit."""
    level: list[Token] = []
    open_groups: list[tuple[Token, list[Token]]] = []
    for count, match in enumerate(TOKEN.finditer(text)):
        if (kind := match.lastgroup) is None or kind == "open_comment":
            break
        if count == limits.SQL_TOKENS:
            raise TooLarge(f"A statement may have {limits.SQL_TOKENS:,} tokens; split it.")
        token = Token(_KINDS[kind], match[kind], match.start(kind))
        if token.text == ")" and open_groups:
            group, level = open_groups.pop()
            group.end = token.end
            continue
        if token.kind is Kind.WORD:
            token.word = token.text.upper() if token.text.isascii() else token.text
            token.keyword = token.word if _is_keyword(token.word, level) else ""
        elif token.kind is Kind.SYMBOL and token.text != "(":
            token.word = token.keyword = token.text
        level.append(token)
        if token.text == "(":
            if len(open_groups) == limits.SQL_DEPTH:
                raise TooLarge(f"A statement's parentheses may be nested {limits.SQL_DEPTH} deep.")
            open_groups.append((token, level))
            token.kind, token.end = Kind.GROUP, len(text)
            token.items = level = []
    return open_groups[0][1] if open_groups else level


def _is_keyword(word: str, before: list[Token]) -> bool:
    """Say whether a word is a keyword or a name, given the tokens before it at its level."""
    if word in _RESERVED:
        return True
    if not before:
        return False
    last = before[-1]
    if word == "BY":
        return last.word in ("GROUP", "ORDER", "PARTITION")
    if word not in _AFTER_OPERAND:
        return False
    if last.keyword == "NOT":
        return len(before) > 1 and before[-2].ends_operand
    return last.ends_operand or (word in JOIN_WORDS and last.keyword in JOIN_WORDS)


def walk(tokens: Tokens) -> Iterator[Token]:
    """Yield every token in the order written, including those inside parentheses."""
    pending = [iter(tokens)]
    while pending:
        for token in pending[-1]:
            yield token
            if token.items:
                pending.append(iter(token.items))
                break
        else:
            pending.pop()


def words(tokens: Tokens) -> tuple[str, ...]:
    return tuple(token.word for token in tokens)


def find(tokens: Tokens, *keywords: str) -> int:
    """Return the index of the first of these keywords outside parentheses, or else the length."""
    places = (place for place, token in enumerate(tokens) if token.keyword in keywords)
    return next(places, len(tokens))


def split(tokens: Tokens, separates: Callable[[Token], bool] | None = None) -> list[Tokens]:
    """Split tokens at commas, or at the tokens that `separates` picks."""
    runs: list[list[Token]] = [[]]
    for token in tokens:
        if separates(token) if separates else token.keyword == ",":
            runs.append([])
        else:
            runs[-1].append(token)
    return [*runs] if tokens else []


def is_query(token: Token) -> bool:
    """Say whether a token is a subquery in parentheses."""
    return bool(token.items) and token.items[0].word in ("SELECT", "WITH", "VALUES")


def unwrapped(tokens: Tokens) -> Tokens:
    """Return an expression without the parentheses around the whole of it."""
    while len(tokens) == 1 and tokens[0].items and not is_query(tokens[0]):
        if find(tokens[0].items, ",") < len(tokens[0].items):
            break
        tokens = tokens[0].items
    return tokens


def place_after(before: str) -> tuple[int, int]:
    """Return the line and the column of what follows this start of a statement."""
    return before.count("\n") + 1, len(before) - before.rfind("\n")


def source_text(text: str, tokens: Tokens) -> str:
    """Return the part of a statement's text that these tokens span."""
    return text[tokens[0].start : tokens[-1].end] if tokens else ""
