"""Runs the shell's `get`, `put`, `delete` and `scan`, as part of any open transaction."""

import json
import re
from collections.abc import Iterable

from quorlite import Item, RawJSON
from quorlite.cli.common.exact_json import DECODER, MEANT_AS_JSON, on_one_line
from quorlite.cli.common.terminal import counted, quoted
from quorlite.cli.shell.output import print_rows
from quorlite.cli.shell.state import Shell, ShellError

KEY_COMMANDS = {
    "get": ("KEY", "Show a key's value and version."),
    "put": ("KEY VALUE", "Store JSON, or plain words as a string."),
    "delete": ("KEY", "Delete a key."),
    "scan": ("[PREFIX [LIMIT]]", "List keys in order."),
}
_PARTS = re.compile(
    r"""(\w+)(?:\s+("(?:[^"\\]|\\.)*+"|'(?:[^']|'')*+'|[^\s"']\S*+)(?:\s+(.+))?)?""", re.DOTALL
)


def run_key_command(shell: Shell, line: str) -> None:
    parts = _PARTS.fullmatch(line.removesuffix(";").rstrip())
    if not parts:
        raise ShellError("A quoted key must be closed, and have a space after it.")
    name, target = parts[1].lower(), shell.session.target
    match name, parts[2] and _key(parts[2]), parts[3]:
        case "get", str(key), None:
            item = target.get_item(key)
            if item is None:
                raise ShellError(f"There is no key {quoted(key)}.")
            _print_items(shell, [item])
        case "put", str(key), str(value):
            target.put(key, _value(value))
            shell.remark(f"Stored {quoted(key)}.")
        case "delete", str(key), None:
            outcome = "Deleted" if target.delete(key) else "There was no key"
            shell.remark(f"{outcome} {quoted(key)}.")
        case "scan", prefix, limit if re.fullmatch("[0-9]{1,18}", limit or "0"):
            _print_items(shell, target.scan(prefix or "", limit=int(limit) if limit else None))
        case _:
            raise ShellError(f"Write it as: {name} {KEY_COMMANDS[name][0]}.")


def _key(text: str) -> str:
    if text.startswith("'"):
        return text[1:-1].replace("''", "'")
    try:
        return str(json.loads(text)) if text.startswith('"') else text
    except ValueError as error:
        raise ShellError(f"The key is not a valid JSON string ({error}).") from None


def _value(text: str) -> str | RawJSON:
    """Return what `put` stores, which is JSON if the text looks like JSON, or else a string."""
    if not MEANT_AS_JSON.match(text):
        return text
    try:
        DECODER.decode(text)
    except RecursionError:
        raise ShellError("The value is nested too deeply.") from None
    except ValueError as error:
        raise ShellError(
            f"The value is not valid JSON ({error}); mend it, or put text in double quotes."
        ) from None
    return RawJSON(text)


def _print_items(shell: Shell, items: Iterable[Item]) -> None:
    rows = [(item.key, RawJSON(on_one_line(item.json)), item.version) for item in items]
    print_rows(shell.mode, ["key", "value", "version"], rows)
    shell.remark(f"({counted(len(rows), 'key')})")
