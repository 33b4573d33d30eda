"""Implements REGEXP, with the syntax and the meaning of Python's `re.search`.

`re` itself can take exponential time, and holds the interpreter's lock meanwhile. So it only
parses. A pattern is then translated for RE2, which takes linear time. One that RE2 cannot express,
as with a lookahead, goes to the `regex` package under a timeout. Both free the lock as they match.

Replicas compute index entries on their event loops and must agree on them, which a timeout would
not allow. So only a linear pattern may be part of an index.
"""

import re
import warnings
from collections.abc import Callable
from functools import lru_cache
from importlib import import_module
from typing import Any

from quorlite.protocol.errors import SqlError
from quorlite.protocol.sql_values import SqlValue

# SQLite has the same limit for LIKE.
PATTERN_CHARACTERS = 50_000
# A pattern's weight counts its parts with its repeats written out. A literal character weighs 1.
CLASS_WEIGHT = 4
MOST_WEIGHT = 100_000
# This bounds a linear pattern's weight times the length of a text, to half a second at worst.
MOST_STEPS = 100_000_000
# RE2 holds the interpreter's lock as it compiles, and Unicode's letters are a large set.
MOST_SETS, MOST_LETTER_SETS, PROGRAM_BYTES = 500, 50, 3 << 20
BACKTRACKING_SECONDS = 1.0

_parser = import_module("re._parser")
# The parser warns of patterns such as `[[a]`, and a node's log is no place for that.
warnings.filterwarnings("ignore", "Possible (nested )?set", FutureWarning)

_SPACE = r"\t-\r\x1c-\x20\x85\p{Z}"
# Each category has its members as RE2 spells them, in Unicode and in ASCII.
_CATEGORIES = {
    "DIGIT": (r"\p{Nd}", "0-9"),
    "SPACE": (_SPACE, r"\t-\r\x20"),
    "WORD": (r"\p{L}\p{N}_", "0-9A-Za-z_"),
}
_REPEATS = ("MAX_REPEAT", "MIN_REPEAT", "POSSESSIVE_REPEAT")


class _NotLinear(Exception):
    """RE2 cannot express the pattern."""


def regexp(pattern: SqlValue, value: SqlValue) -> int:
    """Say whether a pattern matches anywhere in a value."""
    search, _ = _compiled(_text(pattern))
    return int(search(_text(value)))


def is_linear(pattern: str) -> bool:
    """Say whether a pattern's answers depend on no timeout, or raise `SqlError` if it is wrong."""
    return _compiled(pattern)[1]


def _text(value: SqlValue) -> str:
    return value.decode(errors="replace") if isinstance(value, bytes) else str(value)


@lru_cache(maxsize=64)
def _compiled(pattern: str) -> tuple[Callable[[str], bool], bool]:
    if len(pattern) > PATTERN_CHARACTERS:
        raise SqlError(f"A REGEXP pattern may have {PATTERN_CHARACTERS:,} characters.")
    try:
        tree = _parser.parse(pattern)
        if _weight(tree, at_most=False) > MOST_WEIGHT:
            raise SqlError("The REGEXP pattern is too large once its repeats are written out.")
        try:
            return _linear(tree), True
        except _NotLinear:
            return _backtracking(pattern), False
    except (re.error, OverflowError, RecursionError, ValueError) as failure:
        raise SqlError(f"The REGEXP pattern is wrong: {str(failure)[:200]}.") from None


def _linear(tree: Any) -> Callable[[str], bool]:
    # The engines are loaded only when needed, since every command imports this module.
    re2 = import_module("re2")
    options = re2.Options()
    options.log_errors, options.max_mem = False, PROGRAM_BYTES
    spelled = _translated(tree, tree.state.flags, is_last=True)
    if spelled.count("[") > MOST_SETS or spelled.count(r"\p{L}") > MOST_LETTER_SETS:
        raise _NotLinear
    try:
        compiled = re2.compile(spelled, options)
    except re2.error:
        raise _NotLinear from None
    longest = MOST_STEPS // max(_weight(tree, at_most=True), 1)

    def search(text: str) -> bool:
        if len(text) > longest:
            raise SqlError(
                f"This REGEXP pattern can be matched with {longest:,} characters at most."
            )
        return compiled.search(text.encode()) is not None

    return search


def _backtracking(pattern: str) -> Callable[[str], bool]:
    regex = import_module("regex")
    try:
        compiled = regex.compile(pattern, regex.VERSION0, cache_pattern=False)
    except regex.error as failure:
        raise re.error(str(failure)) from None

    def search(text: str) -> bool:
        try:
            return bool(compiled.search(text, concurrent=True, timeout=BACKTRACKING_SECONDS))
        except TimeoutError:
            raise SqlError(
                f"The REGEXP pattern took over {BACKTRACKING_SECONDS:g} s on one value."
            ) from None

    return search


def _weight(tree: Any, at_most: bool) -> int:
    """Weigh a pattern, with each repeat written out its most times, or else its fewest."""
    total = 0
    for kind, content in tree:
        if kind.name in _REPEATS:
            fewest, most, body = content
            times = most if at_most and most != _parser.MAXREPEAT else fewest
            total += max(times, 1) * _weight(body, at_most)
            continue
        parts = content[1] if kind.name == "BRANCH" else content
        listed = parts if isinstance(parts, list | tuple) else [parts]
        inner = [part for part in listed if isinstance(part, _parser.SubPattern)]
        own = 1 if inner or kind.name == "LITERAL" else CLASS_WEIGHT
        total += own + sum(_weight(part, at_most) for part in inner)
    return total


def _translated(tree: Any, flags: int, is_last: bool) -> str:
    """Spell a pattern for RE2. `is_last` says that nothing has to match after it."""
    last = len(tree) - 1
    parts = enumerate(tree)
    return "".join(
        _part(kind, content, flags, is_last and n == last) for n, (kind, content) in parts
    )


def _part(kind: Any, content: Any, flags: int, is_last: bool) -> str:
    match kind.name:
        case "LITERAL":
            return _cased(_character(content), flags)
        case "NOT_LITERAL":
            return _cased(f"[^{_character(content)}]", flags)
        case "IN":
            return _cased(_set(content, flags), flags)
        case "ANY":
            return "(?s:.)" if flags & re.DOTALL else "."
        case "AT":
            return _anchor(content.name, flags, is_last)
        case "BRANCH":
            return f"(?:{'|'.join(_translated(each, flags, is_last) for each in content[1])})"
        case "SUBPATTERN":
            _, added, removed, body = content
            flags &= ~re.ASCII if added & re.UNICODE else ~0
            return _translated(body, (flags | added) & ~removed, is_last)
        case "MAX_REPEAT" | "MIN_REPEAT":
            fewest, most, body = content
            counts = f"{fewest},{'' if most == _parser.MAXREPEAT else most}"
            return f"(?:{_translated(body, flags, is_last and most == 1)}){{{counts}}}"
    raise _NotLinear


def _character(code: int) -> str:
    return f"\\x{{{code:x}}}"


def _cased(spelled: str, flags: int) -> str:
    if flags & re.IGNORECASE and flags & re.ASCII:
        raise _NotLinear
    return f"(?i:{spelled})" if flags & re.IGNORECASE else spelled


def _set(members: list[Any], flags: int) -> str:
    negated, listed, complements = False, "", []
    for kind, content in members:
        if kind.name == "NEGATE":
            negated = True
        elif kind.name == "LITERAL":
            listed += _character(content)
        elif kind.name == "RANGE":
            listed += "-".join(map(_character, content))
        elif spellings := _CATEGORIES.get(content.name.rpartition("_")[2]):
            spelled = spellings[bool(flags & re.ASCII)]
            if "_NOT_" in content.name:
                complements.append(f"[^{spelled}]")
            else:
                listed += spelled
        else:
            raise _NotLinear
    if negated and complements:
        raise _NotLinear
    choices = [f"[{'^' * negated}{listed}]"] * bool(listed) + complements
    return f"(?:{'|'.join(choices)})"


def _anchor(name: str, flags: int, is_last: bool) -> str:
    match name:
        case "AT_BEGINNING" if flags & re.MULTILINE:
            return "(?m:^)"
        case "AT_END" if flags & re.MULTILINE:
            return "(?m:$)"
        case "AT_BEGINNING" | "AT_BEGINNING_STRING":
            return r"\A"
        case "AT_END_STRING":
            return r"\z"
        # Python's `$` also matches before a last line feed.
        case "AT_END" if is_last:
            return r"\n?\z"
        # RE2 knows only ASCII's word boundaries.
        case "AT_BOUNDARY" if flags & re.ASCII:
            return r"\b"
    raise _NotLinear
