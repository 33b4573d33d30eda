"""Storage formats: which one a database has, and the migrations from each to the next.

A change to anything that is stored needs a migration here, and a new fixture (docs/upgrades.md).
"""

import apsw

from quorlite.protocol.errors import StartupError

APPLICATION_ID = int.from_bytes(b"Qrlt")
BLANK, CURRENT = 0, 2


def stored_format(connection: apsw.Connection) -> int:
    """The database's format, or BLANK. Refuses one that this version cannot use."""
    application, stored = connection.pragma("application_id"), connection.pragma("user_version")
    if application == 0 and not connection.execute("SELECT 1 FROM sqlite_master").fetchall():
        return BLANK
    if application != APPLICATION_ID or stored < 1:
        raise StartupError("The data directory holds a database that is not Quorlite's.")
    return int(stored)
