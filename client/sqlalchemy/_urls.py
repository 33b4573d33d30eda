"""Turns a SQLAlchemy URL into the arguments of `quorlite.dbapi.connect`."""

import math
from collections.abc import Callable, Sequence
from typing import Any

from sqlalchemy import URL
from sqlalchemy.exc import ArgumentError
from sqlalchemy.util import asbool

from quorlite._transport.urls import DEFAULT_URL, node_urls
from quorlite.protocol.errors import BadRequest

_DEFAULT_PORT = DEFAULT_URL.rpartition(":")[2]


def _seconds(text: str) -> float:
    if not 0 <= (seconds := float(text)) < math.inf:
        raise ValueError(text)
    return seconds


# Each option has the function that reads it, and the words for what that takes.
_OPTIONS: dict[str, tuple[Callable[[str], object], str]] = {
    "ca_file": (str, "a path"),
    "check_same_thread": (asbool, "true or false"),
    "detect_types": (int, "a whole number"),
    "discover": (asbool, "true or false"),
    "timeout": (_seconds, "a number of seconds"),
    "tls": (asbool, "true or false"),
}


def connect_arguments(url: URL) -> dict[str, Any]:
    """Return the keywords that a URL stands for. No error quotes a value, which may be a token."""
    if url.username and not url.password:
        raise ArgumentError(
            "Quorlite has no users. Give the token as the password, as in "
            "quorlite://:TOKEN@host:7401, or in QUORLITE_TOKEN."
        )
    if url.database:
        raise ArgumentError("A cluster is one database, so its URL has no path after host:port.")
    if url.port is not None and not url.host:
        raise ArgumentError("The URL has a port and no host.")
    query = dict(url.normalized_query)
    hosts = list(query.pop("host", ()))
    if url.host:
        host = f"[{url.host}]" if ":" in url.host else url.host
        hosts.insert(0, f"{host}:{_DEFAULT_PORT if url.port is None else url.port}")
    options = {name: _option(name, values) for name, values in query.items()}
    if url.password:
        options["token"] = url.password
    tls = options.pop("tls", None)
    if tls is not None and not hosts:
        raise ArgumentError("The option tls needs a host. QUORLITE_URL has a scheme of its own.")
    if hosts:
        # With no scheme, the client uses TLS if it has a CA file.
        scheme = {None: "", True: "https://", False: "http://"}[tls]
        options["url"] = [scheme + host for host in hosts]
        try:
            node_urls(options["url"], options.get("ca_file"))
        except BadRequest:
            raise ArgumentError("Each host in the URL must look like host:7401.") from None
    return options


def _option(name: str, values: Sequence[str]) -> Any:
    if name not in _OPTIONS:
        raise ArgumentError(
            f"A Quorlite URL has no option {name!r}. It has host, {', '.join(_OPTIONS)}."
        )
    read, meaning = _OPTIONS[name]
    try:
        [value] = values
        return read(value)
    except ValueError:
        raise ArgumentError(f"The URL's option {name} must be {meaning}, given once.") from None
