"""Parses strict JSON, whose numbers never pass through a float."""

import json
import re
from collections import Counter
from dataclasses import dataclass
from typing import Any, NoReturn

from quorlite.cli.common.terminal import quoted

# Text that begins like JSON, or is another language's spelling of a JSON word, was meant as JSON.
MEANT_AS_JSON = re.compile(
    r"""\s*( [\[{"'] | [-+.]*\d | (true|false|null|none|nan|-?infinity|)\s*$ )""",
    re.IGNORECASE | re.VERBOSE,
)


@dataclass(frozen=True, slots=True)
class Number:
    """Holds a JSON number as it was written."""

    text: str


def _refuse_constant(name: str) -> NoReturn:
    raise ValueError(f"{name} is not a JSON value")


def _refuse_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    fields = dict(pairs)
    if len(fields) < len(pairs):
        [(name, _)] = Counter(name for name, _ in pairs).most_common(1)
        raise ValueError(f"the field {quoted(name)} appears twice in one object")
    return fields


DECODER = json.JSONDecoder(
    parse_int=Number,
    parse_float=Number,
    parse_constant=_refuse_constant,
    object_pairs_hook=_refuse_repeats,
)


def on_one_line(text: str) -> str:
    """Give the same JSON without the white space between its tokens."""
    import msgspec

    return msgspec.json.format(text, indent=-1)
