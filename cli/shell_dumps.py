"""The statements with which `sqlite3 .dump` reaches into SQLite's own tables."""

import re

from quorlite.protocol.errors import Unsupported

_NEEDLESS = re.compile(
    r"(PRAGMA\s+writable_schema\s*=\s*\w+"
    r"|CREATE TABLE IF NOT EXISTS sqlite_(sequence|stat\d)\([\w, ]*\))\s*;?\s*",
    re.IGNORECASE,
)
_VIRTUAL_TABLE = re.compile(r"INSERT INTO sqlite_(schema|master)\([^\n]*'CREATE VIRTUAL TABLE")


def is_needless(sql: str) -> bool:
    """Whether it only prepares tables that the nodes keep by themselves."""
    return bool(_NEEDLESS.fullmatch(sql))


def refuse_virtual_table(sql: str) -> None:
    """A node would only say that the schema table cannot be written."""
    if _VIRTUAL_TABLE.match(sql):
        raise Unsupported(
            "CREATE VIRTUAL TABLE is not supported; drop the table from a copy of the database, "
            "and dump that."
        )
