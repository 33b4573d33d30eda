"""Tells from a statement's text what kind it is, for those that act as a connection does."""

import re
from collections.abc import Iterator
from itertools import dropwhile, islice, pairwise

from msgspec import Raw

from quorlite.protocol.sql_lexer import TOKEN, WORD, token_texts

_READING_VERBS = ("SELECT", "VALUES", "EXPLAIN", "PRAGMA")
_SAVEPOINT_VERBS = ("SAVEPOINT", "RELEASE", "ROLLBACK")
_STORED_PRAGMA = re.compile(r"(?:user_version|application_id)\W*[=(]", re.IGNORECASE)
# An empty name asks for a private database too, and so does NULL.
_PRIVATE_NAME = re.compile(r"""memory|''|""|null|None""", re.IGNORECASE)
_TEMPORARY = {("CREATE", "TEMP"), ("CREATE", "TEMPORARY"), ("TEMP", ".")}
_WRITING_VERBS = ("INSERT", "REPLACE", "UPDATE", "DELETE")
_QUOTED_NAME = r"""(?:"[^"]*")+|(?:'[^']*')+|(?:`[^`]*`)+|\[[^]]*]"""
# SQLite ignores a transaction's name.
_NAME = rf"(?!(?:TO|READONLY)\b)[^\W\d][\w$]*|{_QUOTED_NAME}"
_CONTROL = re.compile(
    r"(BEGIN(?: DEFERRED| IMMEDIATE| EXCLUSIVE)?|COMMIT|END|ROLLBACK)"
    rf"(?: TRANSACTION(?: (?:{_NAME}))?)?( READ ?ONLY)?"
)
_SAVEPOINT = re.compile(
    r"SAVEPOINT|(?:RELEASE|ROLLBACK(?: TRANSACTION(?: .+)?)? TO)(?: SAVEPOINT)?"
)
_SAVEPOINT_NAME = re.compile(f"{WORD}|{_QUOTED_NAME}")
# A driver asks for each statement's verb several times, and this spares it the tokenizer.
_PLAIN_VERB = re.compile(r"[ \n]*(?!WITH\b)([A-Z]+)[ \n]", re.IGNORECASE | re.ASCII)


def verb_of(sql: str) -> str:
    """Return a statement's first word in capitals, or the verb that follows its WITH clause."""
    if plain := _PLAIN_VERB.match(sql):
        return plain[1].upper()
    words = _outer_words(sql)
    verb = next(words, "")
    if verb != "WITH":
        return verb
    after_group = (next(words, "") for word in words if word == ")")
    return next((word for word in after_group if word in _READING_VERBS + _WRITING_VERBS), verb)


def may_write(sql: object) -> bool:
    """Say whether a statement may write.

    When unsure it says yes, which costs no more than an unused idempotency key.
    """
    if not isinstance(sql, str):
        return True
    if (verb := verb_of(sql)) == "PRAGMA":
        return bool(_STORED_PRAGMA.search("".join(token_texts(sql))))
    return verb not in _READING_VERBS + _SAVEPOINT_VERBS


def may_make_private(sql: object, params: object) -> bool:
    """Say whether a statement may make a temporary object, or attach a database in memory."""
    if not isinstance(sql, str) or (verb := verb_of(sql)) not in ("CREATE", "PRAGMA", "ATTACH"):
        return False
    if verb == "ATTACH":
        given = bytes(params) if isinstance(params, Raw) else params or ""
        return bool(_PRIVATE_NAME.search(f"{sql} {given}"))
    opening = (text.strip("\"'`[]").upper() for text in islice(token_texts(sql), 9))
    return not _TEMPORARY.isdisjoint(pairwise(opening)) and may_write(sql)


def changes_rows(sql: str) -> bool:
    """Say whether a statement is an INSERT, REPLACE, UPDATE or DELETE."""
    return verb_of(sql) in _WRITING_VERBS


def has_word(sql: str, word: str) -> bool:
    """Say whether a keyword, given in capitals, stands outside all parentheses."""
    return word in sql.upper() and word in _outer_words(sql)


def locks_for_update(sql: str) -> bool:
    """Say whether a statement is a query with a FOR UPDATE, its own or a subquery's."""
    if "UPDATE" not in sql.upper() or verb_of(sql) not in ("SELECT", "VALUES"):
        return False
    return ("FOR", "UPDATE") in pairwise(token_texts(sql.upper()))


def calls_function(sql: str, name: str) -> bool:
    """Say whether a statement calls the function that has this name in capitals."""
    capitals = sql.upper()
    if name not in capitals:
        return False
    pairs = pairwise(token_texts(capitals))
    return any(after == "(" and text.strip('"`[]') == name for text, after in pairs)


def transaction_control(sql: str) -> str | None:
    """Return the statement in its plainest spelling if it begins or ends a transaction.

    That is BEGIN, BEGIN IMMEDIATE, BEGIN READ ONLY, COMMIT or ROLLBACK.
    """
    verb = verb_of(sql)
    if verb not in ("BEGIN", "COMMIT", "END", "ROLLBACK"):
        return None
    found = _CONTROL.fullmatch(" ".join(_without_end_semicolons(sql)).upper())
    if not found or (found[2] and verb != "BEGIN"):
        return None
    if found[2]:
        return "BEGIN READ ONLY"
    if found[1] in ("BEGIN IMMEDIATE", "BEGIN EXCLUSIVE"):
        return "BEGIN IMMEDIATE"
    return "COMMIT" if verb == "END" else verb


def savepoint_control(sql: str) -> tuple[str, bytes] | None:
    """Return the verb of a SAVEPOINT, RELEASE or ROLLBACK TO, and its name in lower case."""
    if verb_of(sql) not in _SAVEPOINT_VERBS:
        return None
    *words, name = _without_end_semicolons(sql)
    if not (_SAVEPOINT.fullmatch(" ".join(words).upper()) and _SAVEPOINT_NAME.fullmatch(name)):
        return None
    if name[0] in "'\"`[":
        name = name[1:-1] if name[0] == "[" else name[1:-1].replace(name[0] * 2, name[0])
    return words[0].upper(), name.encode().lower()


def _without_end_semicolons(sql: str) -> list[str]:
    """Return a statement's tokens, less the semicolons before and after it."""
    texts = list(dropwhile(";".__eq__, token_texts(sql)))
    while texts[-1:] == [";"]:
        texts.pop()
    return texts


def _outer_words(sql: str) -> Iterator[str]:
    """Yield the words outside parentheses in capitals, with a `)` in the place of each group.

    Commas are yielded too, or a table of a WITH that is named `pragma` would pass for the verb.
    """
    depth = 0
    for token in TOKEN.finditer(sql):
        if word := token["word"]:
            if depth == 0:
                yield word.upper()
        elif (symbol := token["symbol"]) == "(":
            depth += 1
        elif symbol == ")":
            depth -= 1
            if depth == 0:
                yield symbol
        elif symbol == "," and depth == 0:
            yield symbol
