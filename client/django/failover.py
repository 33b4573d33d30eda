"""Connects through the other nodes of a cluster when those in the settings are down.

A connection learns the other nodes by itself, but by default Django opens a new one for each
request. So the process keeps what its last connection learned.
"""

import time
from typing import Any, NamedTuple

from quorlite import dbapi
from quorlite._transport.nodes import Nodes
from quorlite.protocol.errors import Unavailable

# A frozen node takes seconds to give up on, so it is left alone for this long afterwards.
AVOID_SECONDS = 30.0


class _Known(NamedTuple):
    cluster: str | None
    others: list[str]
    avoid_until: float = 0.0


_known: dict[tuple[str, ...], _Known] = {}


def connect(url: list[str], **options: Any) -> dbapi.Connection:
    """Connect as `dbapi.connect` does, through the given nodes or those found through them."""
    given = tuple(url)
    known = _known.get(given) if options["discover"] else None
    is_avoided = known is not None and time.monotonic() < known.avoid_until
    if is_avoided and (connection := _through_others(given, options)):
        return connection
    try:
        connection = dbapi.connect(url, **options)
    except dbapi.OperationalError as error:
        if known is None or is_avoided or not isinstance(error.__cause__, Unavailable):
            raise
        _known[given] = known._replace(avoid_until=time.monotonic() + AVOID_SECONDS)
        if (connection := _through_others(given, options)) is None:
            raise
        return connection
    nodes = _nodes_of(connection)
    _known[given] = _Known(nodes._cluster, [node for node in nodes.known() if node not in given])
    return connection


def _through_others(given: tuple[str, ...], options: dict[str, Any]) -> dbapi.Connection | None:
    known = _known[given]
    for node in known.others:
        try:
            connection = dbapi.connect(node, **options)
        except dbapi.OperationalError:
            continue
        # An address that a node advertises can lead to another cluster from here.
        if (nodes := _nodes_of(connection))._cluster == known.cluster:
            _known[given] = known._replace(others=[n for n in nodes.known() if n not in given])
            return connection
        connection.close()
    return None


def _nodes_of(connection: dbapi.Connection) -> Nodes:
    return connection._open_session().database._core._router.nodes
