"""Checks the URLs that a user gives, and brings them to the form `scheme://host:port`."""

import os
import re
from collections.abc import Sequence

from quorlite.protocol.addresses import split_address
from quorlite.protocol.credentials import CA_FILE_VARIABLE, TOKEN_VARIABLE
from quorlite.protocol.errors import BadRequest

DEFAULT_URL = "http://127.0.0.1:7401"

_NODE_URL = re.compile(r"(?:(https?)://)?(.*?)/?", re.DOTALL)


def node_urls(url: str | Sequence[str] | None, ca_file: object = None) -> list[str]:
    """Return the checked URLs. One without a scheme is https if there is a CA file to trust."""
    scheme = "https" if ca_file or os.environ.get(CA_FILE_VARIABLE) else "http"
    if url is None:
        url = os.environ.get("QUORLITE_URL") or DEFAULT_URL
    given = url.split(",") if isinstance(url, str) else url
    if not given:
        raise BadRequest(f"Give the URL of at least one node, such as {DEFAULT_URL}.")
    # The message leaves out the URL, since what comes before the @ may be a secret.
    if any("@" in str(text) for text in given):
        raise BadRequest(f"A node's URL has no user or password; use {TOKEN_VARIABLE}.")
    urls = [_node_url(text, scheme) for text in given]
    if len({url.partition(":")[0] for url in urls}) > 1:
        raise BadRequest("If one URL begins with https://, all of them must.")
    return urls


def address_of(url: str) -> str:
    return url.partition("://")[2]


def _node_url(text: str, default_scheme: str) -> str:
    parts = _NODE_URL.fullmatch(str(text).strip().lower())
    assert parts
    try:
        host, port = split_address(parts[2])
    except ValueError:
        raise BadRequest(f"{text!r} is not a node's URL, which looks like {DEFAULT_URL}.") from None
    return f"{parts[1] or default_scheme}://{f'[{host}]' if ':' in host else host}:{port}"
