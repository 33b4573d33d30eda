"""Turns an entry of `DATABASES` into the arguments of `quorlite.dbapi.connect`.

An entry that a test run has set up gives only its test cluster. Any other is refused during a test
run, which therefore cannot reach the live cluster.
"""

import math
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from django.conf import settings
from django.core.exceptions import ImproperlyConfigured

from quorlite._transport.urls import DEFAULT_URL, node_urls
from quorlite.dbapi import OperationalError
from quorlite.protocol.addresses import split_address
from quorlite.protocol.errors import BadRequest

# A test cluster has this before its `NAME`.
TEST_PREFIX = "quorlite-test-"
# Under this key, `TEST` maps the name of each running test cluster to its URL.
TEST_URLS = "RUNNING_CLUSTERS"

_DEFAULT_HOST, _DEFAULT_PORT = split_address(DEFAULT_URL.removeprefix("http://"))
_OWN_OPTIONS = ("ca_file", "discover", "tls")
_SQLITE_OPTIONS = ("detect_types", "factory", "init_command", "timeout", "transaction_mode")
# Django overrides the first three on SQLite too, and the nodes have caches of their own.
_IDLE_OPTIONS = ("check_same_thread", "isolation_level", "uri", "cached_statements")
_TRUTH = {"true": True, "1": True, "false": False, "0": False}
_DJANGO_PROGRAMS = ("manage.py", "django-admin", "__main__.py")


def connect_arguments(entry: Mapping[str, Any]) -> dict[str, Any]:
    """Return where to connect and how. No error quotes a value, which may be a token."""
    options = entry["OPTIONS"]
    if unknown := options.keys() - {*_OWN_OPTIONS, *_SQLITE_OPTIONS, *_IDLE_OPTIONS}:
        known = ", ".join(sorted(_OWN_OPTIONS + _SQLITE_OPTIONS))
        raise ImproperlyConfigured(f"Quorlite has no option {min(unknown)!r}. It has {known}.")
    arguments = {name: options[name] for name in ("detect_types", "factory") if name in options}
    if options.get("timeout") is not None:
        arguments["timeout"] = _seconds(options["timeout"])
    if url := entry["TEST"].get(TEST_URLS, {}).get(entry["NAME"]):
        return {**arguments, "url": [url], "discover": False}
    if str(entry["NAME"]).startswith(TEST_PREFIX) or _is_test_run():
        raise OperationalError(
            "A test run may not use the live cluster, and has no test cluster running for this "
            "database. Query it from a django.test.TestCase that lists it in `databases`."
        )
    _check_is_one_database(entry)
    return {
        **arguments,
        "url": _urls(entry),
        "token": entry["PASSWORD"] or None,
        "ca_file": options.get("ca_file"),
        "discover": _flag(options, "discover") is not False,
    }


def _check_is_one_database(entry: Mapping[str, Any]) -> None:
    """Refuse aliases that were two SQLite files, and would now mix their rows in one cluster."""
    for alias, other in settings.DATABASES.items():
        same = all(
            (other.get(key) or "") == (entry[key] or "") for key in ("ENGINE", "HOST", "PORT")
        )
        if (
            same
            and entry["NAME"]
            and other.get("NAME")
            and str(other["NAME"]) != str(entry["NAME"])
        ):
            raise ImproperlyConfigured(
                f"The database {alias!r} has this HOST and PORT under another NAME, but a cluster "
                "is one database. Give each a cluster of its own, or both the same NAME."
            )


def _urls(entry: Mapping[str, Any]) -> list[str]:
    options = entry["OPTIONS"]
    if entry["USER"] and not entry["PASSWORD"]:
        raise ImproperlyConfigured("Quorlite has no users. Give its token as the PASSWORD.")
    # With no scheme, the client uses TLS if it has a CA file.
    scheme = {None: "", True: "https://", False: "http://"}[_flag(options, "tls")]
    urls = None
    if entry["HOST"] or entry["PORT"] or scheme:
        hosts = (entry["HOST"] or _DEFAULT_HOST).split(",")
        urls = [_url(host.strip(), entry["PORT"] or _DEFAULT_PORT, scheme) for host in hosts]
    try:
        return node_urls(urls, options.get("ca_file"))
    except BadRequest:
        raise ImproperlyConfigured(
            "HOST, or else QUORLITE_URL, must list nodes such as db1, db2:7401 or https://db3:7401,"
            " all with one scheme. PORT must be a port's number."
        ) from None


def _url(host: str, port: object, scheme: str) -> str:
    """Give a host the port and the scheme that it does not have itself."""
    own_scheme, separator, address = host.removesuffix("/").rpartition("://")
    if own_scheme and scheme not in ("", own_scheme.lower() + separator):
        raise ImproperlyConfigured("The option tls contradicts the scheme in HOST.")
    if address.count(":") > 1 and not address.startswith("["):
        address = f"[{address}]"
    if ":" not in address.rpartition("]")[2]:
        address = f"{address}:{port}"
    return f"{own_scheme + separator or scheme}{address}"


def _flag(options: Mapping[str, Any], name: str) -> bool | None:
    """Read an option that is true or false, as which a URL's parser may have left text."""
    if options.get(name) is None:
        return None
    if (flag := _TRUTH.get(str(options[name]).lower())) is None:
        raise ImproperlyConfigured(f"The option {name} must be true or false.")
    return flag


def _seconds(value: Any) -> float:
    try:
        if 0 <= (seconds := float(value)) < math.inf:
            return seconds
    except (TypeError, ValueError):
        pass
    raise ImproperlyConfigured("The option timeout must be a number of seconds.")


def _is_test_run() -> bool:
    """Say whether Django's tests are running, or their runner is still importing the project."""
    utilities = sys.modules.get("django.test.utils")
    return (
        hasattr(getattr(utilities, "_TestState", None), "saved_data")
        or "pytest_django.plugin" in sys.modules
        or (sys.argv[1:2] == ["test"] and Path(sys.argv[0]).name in _DJANGO_PROGRAMS)
    )
