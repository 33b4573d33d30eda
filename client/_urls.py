"""The URLs that a user gives, checked and brought to the one form `http://host:port`."""

import os
import re
from collections.abc import Sequence

from quorlite.protocol.errors import BadRequest

DEFAULT_URL = "http://127.0.0.1:7401"

_NODE_URL = re.compile(
    r"""(?:http://)?
        (?P<host> (?:[\w-]{1,63}\.)*[\w-]{1,63}\.? | \[[0-9a-f:.]+\] )
        : (?P<port>\d{1,5}) /?""",
    re.ASCII | re.IGNORECASE | re.VERBOSE,
)


def node_urls(url: str | Sequence[str] | None) -> list[str]:
    if url is None:
        url = os.environ.get("QUORLITE_URL") or DEFAULT_URL
    given = url.split(",") if isinstance(url, str) else url
    if not given:
        raise BadRequest(f"Give the URL of at least one node, such as {DEFAULT_URL}.")
    return [_node_url(text) for text in given]


def _node_url(text: str) -> str:
    parts = _NODE_URL.fullmatch(str(text).strip())
    if parts is None or not 0 < int(parts["port"]) < 65536:
        raise BadRequest(f"{text!r} is not a node's URL, which looks like {DEFAULT_URL}.")
    return f"http://{parts['host'].lower()}:{int(parts['port'])}"
