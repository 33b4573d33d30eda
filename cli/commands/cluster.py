"""Defines `quorlite cluster`."""

import time
from collections.abc import Callable
from typing import Any

import click

import quorlite
from quorlite._blocking.database import send_request
from quorlite._wire.exchange import Request
from quorlite._wire.values import encode
from quorlite.cli.commands.options import url_option
from quorlite.cli.common.terminal import printable
from quorlite.protocol.answers import Empty

POLL_SECONDS = 0.25
# Nodes lose sight of each other for a moment at each step, which is no news.
WORTH_SAYING_SECONDS = 1.5

Status = dict[str, Any]


@click.group()
def cluster() -> None:
    """Change a running cluster. To add a node, start it with `quorlite node --join`."""


@cluster.command()
@click.argument("name")
@url_option
def remove(name: str, url: str | None) -> None:
    """Move a node's shards to the others, and retire it. It may be running or dead.

    This returns once every shard has all its replicas again. Interrupting it stops nothing.
    """

    def gone(status: Status) -> bool:
        return all(node["name"] != name for node in status["nodes"])

    _change(url, "remove", {"node": name}, gone)


@cluster.command()
@click.argument("count", type=click.Choice([1, 3, 5]))
@url_option
def replicas(count: int, url: str | None) -> None:
    """Keep COUNT copies of each shard. This returns once they are made."""
    _change(url, "replicas", {"replicas": count}, lambda status: status["replicas"] == count)


@cluster.command("set")
@click.argument("setting", type=click.Choice(["foreign_keys"]))
@click.argument("value", type=click.Choice(["on", "off"], case_sensitive=False))
@url_option
def set_(setting: str, value: str, url: str | None) -> None:
    """Enforce foreign keys, or not, for every connection that does not choose for itself.

    Turning them on is refused while any row lacks its parent.
    """
    from quorlite.cli.transfer.backup_calls import BackupCalls

    with quorlite.connect(url) as db:
        cascades = BackupCalls(db).set_foreign_keys(value == "on")
    for cascade in cascades:
        click.echo(printable(f"This will now run: {cascade}."))
    click.echo(f"The setting {setting} is {value}.")


def _change(url: str | None, action: str, body: object, made: Callable[[Status], bool]) -> None:
    with quorlite.connect(url) as db:
        request = Request("POST", f"/v1/cluster/{action}", encode(body))
        send_request(db, request, Empty)
        said, said_at = "", 0.0
        while True:
            status = db.status()
            whole = all(node["up"] for node in status["nodes"]) and not status["changing"]
            if whole and made(status):
                click.echo(printable(status["summary"]))
                return
            line = _progress(status)
            if line != said and time.monotonic() > said_at + WORTH_SAYING_SECONDS:
                click.echo(printable(line), err=True)
                said, said_at = line, time.monotonic()
            time.sleep(POLL_SECONDS)


def _progress(status: Status) -> str:
    rows = sum(node["rows_copied"] for node in status["nodes"])
    copying = f"{status['moving']} of {status['shards']} shards to copy; {rows:,} rows so far."
    return " ".join([copying, *status["problems"]])
