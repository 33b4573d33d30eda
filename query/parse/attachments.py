"""Reads ATTACH, DETACH, CREATE DATABASE and DROP DATABASE, and the names that they give."""

from dataclasses import dataclass
from typing import NamedTuple
from urllib.parse import parse_qsl, unquote, urlsplit

from quorlite.protocol.errors import SqlError, Unsupported
from quorlite.query.parse.tokens import Tokens, find, literal, words

MEMORY = ":memory:"


@dataclass(frozen=True, slots=True)
class DatabaseCommand:
    """Holds one of these statements, with the expressions that give its names."""

    verb: str
    # This is the database's name, or for a DETACH its alias.
    name: Tokens
    alias: Tokens = ()
    # This is true if it has IF EXISTS or IF NOT EXISTS.
    is_conditional: bool = False


class FileName(NamedTuple):
    """Holds what an ATTACH asks for. A private database's name begins with `MEMORY`."""

    name: str
    read_only: bool = False

    @property
    def is_private(self) -> bool:
        return self.name.startswith(MEMORY)


def database_command_in(tokens: Tokens) -> DatabaseCommand | None:
    """Read a statement, or return None if it is of another kind."""
    verb, is_named = tokens[0].word, words(tokens[1:2]) == ("DATABASE",)
    if not (verb in ("ATTACH", "DETACH") or (verb in ("CREATE", "DROP") and is_named)):
        return None
    rest = tokens[1 + is_named :]
    condition = {"CREATE": ("IF", "NOT", "EXISTS"), "DROP": ("IF", "EXISTS")}.get(verb, ())
    is_conditional = bool(condition) and words(rest[: len(condition)]) == condition
    rest = rest[len(condition) * is_conditional :]
    end = find(rest, "AS") if verb == "ATTACH" else len(rest)
    command = DatabaseCommand(verb, rest[:end], rest[end + 1 :], is_conditional)
    if not command.name or (verb == "ATTACH" and not command.alias):
        raise SqlError("incomplete input")
    if "KEY" in words(command.alias[1:]):
        raise Unsupported("ATTACH with a KEY is not supported.")
    return command


def file_name_in(text: str) -> FileName:
    """Read a plain name or a `file:` URI."""
    name, mode = text, "rw"
    if text.startswith("file:"):
        try:
            parts = urlsplit(text)
        except ValueError:
            raise SqlError(f"invalid uri: {literal(text[:100])}") from None
        name, options = unquote(parts.path), dict(parse_qsl(parts.query))
        mode = options.get("mode", "ro" if options.get("immutable") == "1" else mode)
        if mode not in ("ro", "rw", "rwc", "memory"):
            raise SqlError(f"no such access mode: {mode[:100]}")
        is_shared = options.get("cache") == "shared" or options.get("vfs") == "memdb"
        if is_shared and (mode == "memory" or name == MEMORY or "vfs" in options):
            raise Unsupported(
                "A database in memory that connections share is not supported. Make one with "
                "CREATE DATABASE, and attach that."
            )
    return FileName(MEMORY if mode == "memory" or not name else name, mode == "ro")
