"""Parses addresses of the form `host:port`."""

import ipaddress
import re
from contextlib import suppress

_ADDRESS = re.compile(
    r"(?: (?P<name> (?:[\w-]{1,63}\.)*[\w-]{1,63}\.? ) | \[(?P<ipv6>.+)\] ) : (?P<port>\d{1,5})",
    re.ASCII | re.VERBOSE,
)


def split_address(address: str) -> tuple[str, int]:
    parts = _ADDRESS.fullmatch(address)
    if parts and 0 < int(parts["port"]) < 65536:
        with suppress(ipaddress.AddressValueError):
            return parts["name"] or str(ipaddress.IPv6Address(parts["ipv6"])), int(parts["port"])
    raise ValueError(f"{address!r} is not of the form HOST:PORT, or [IPV6]:PORT")


def is_loopback(host: str) -> bool:
    """Say whether a host is loopback, without a lookup: a name's owner decides where it leads."""
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host.lower() == "localhost"
