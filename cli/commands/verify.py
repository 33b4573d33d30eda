"""Defines `quorlite verify`."""

import time
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import Any

import click

import quorlite
from quorlite._blocking.database import send_request
from quorlite._wire.exchange import Request
from quorlite._wire.values import encode
from quorlite.cli.commands.options import url_option
from quorlite.cli.common.failure import Failure
from quorlite.cli.common.terminal import counted, printable

POLL_SECONDS = 0.2
# Other replicas make a lost row good within a second or two, if they have it.
MENDING_SECONDS = 3


@click.command()
@click.option(
    "--wait",
    type=click.FloatRange(min=0),
    default=20,
    show_default=True,
    metavar="SECONDS",
    help="How long to wait for a node that is down or mending, while nothing moves.",
)
@click.option(
    "--accept-loss",
    is_flag=True,
    help="Give up the rows that no replica has, and clear the reports of lost writes.",
)
@url_option
def verify(wait: float, accept_loss: bool, url: str | None) -> None:
    """Check every replica's checksums, compare the replicas, and mend what can be mended.

    The exit status is 1 if something damaged is left, or if a node could not be checked.
    """
    with quorlite.connect(url) as db:
        run = _Verification(db, wait)
        names = [node["name"] for node in db.status()["nodes"]]
        unchecked = {name for name in names if not run.check_pages(name)}
        unchecked |= run.compare_rows(unchecked)
        problems = run.problems()
        if accept_loss:
            _say(f"Accepting: {problem}" for problem in problems)
            problems = run.post("accept-loss", None)["problems"]
        status = db.status() if problems or unchecked else run.settled_status()
    _say(node["mended"] for node in status["nodes"] if node["mended"])
    _say(f"{n} was outvoted on {counted(rows, 'row')}." for n, rows in sorted(run.outvoted.items()))
    _say(problems)
    if unchecked:
        _say(problem for problem in status["problems"] if problem not in problems)
        raise Failure(f"{', '.join(sorted(unchecked))} could not be checked. Run this again later.")
    if problems:
        raise Failure("Damage is left.")
    checked = f"{counted(len(names), 'node')} and {counted(run.rows, 'row')}"
    click.echo(f"Checked {checked}. Nothing damaged is left.")


def _say(lines: Iterable[str]) -> None:
    for line in lines:
        click.echo(printable(line))


class _Verification:
    def __init__(self, db: quorlite.Database, wait_seconds: float) -> None:
        self.rows = 0
        self.outvoted: Counter[str] = Counter()
        self._db = db
        self._wait_seconds = wait_seconds

    def check_pages(self, name: str) -> bool:
        """Say whether the node was checked. One that finds damage steps aside for a while."""
        for _ in self._patiently():
            with suppress(quorlite.Unavailable):
                if any(node["name"] == name and node["up"] for node in self._db.status()["nodes"]):
                    start = 0
                    while start is not None:
                        start = self.post("pages", {"node": name, "start": start})["next"]
                    return True
        return False

    def compare_rows(self, absent: set[str]) -> set[str]:
        """Give the nodes that were left out of some of it."""
        cursor: str | None = ""
        while cursor is not None:
            page = self._compare_page(cursor, absent)
            absent, cursor = absent | {*page["unreachable"]}, page["cursor"]
            self.rows += page["rows"]
        return absent

    def problems(self) -> list[str]:
        """Give what is still damaged once mending has come to a stop."""
        problems: list[str] = []
        changed_at = time.monotonic()
        while time.monotonic() < changed_at + MENDING_SECONDS:
            found = self._call(Request("GET", "/v1/verify/damage"))["problems"]
            if not found:
                return []
            if found != problems:
                problems, changed_at = found, time.monotonic()
            time.sleep(POLL_SECONDS)
        return problems

    def settled_status(self) -> dict[str, Any]:
        """Wait for rebuilds of nodes to end, and for the news of that to reach `status`."""
        for _ in self._patiently():
            status = self._db.status()
            if not status["damaged"] and all(n["state"] != "rebuilding" for n in status["nodes"]):
                break
        return status

    def post(self, step: str, body: object) -> dict[str, Any]:
        return self._call(Request("POST", f"/v1/verify/{step}", encode(body) if body else b""))

    def _compare_page(self, cursor: str, absent: set[str]) -> dict[str, Any]:
        page: dict[str, Any] | None = None
        for _ in self._patiently():
            with suppress(quorlite.Unavailable):
                page = self.post("rows", {"cursor": cursor})
                self.outvoted.update(page["outvoted"])
                if absent.issuperset(page["unreachable"]):
                    break
        return page or self.post("rows", {"cursor": cursor})

    def _patiently(self) -> Iterator[None]:
        """Go round until the wait is over. It starts again whenever rows have been copied."""
        copied, give_up = None, 0.0
        while True:
            yield
            status = self._db.status()
            now = [node["rows_copied"] for node in status["nodes"]]
            if now != copied:
                copied, give_up = now, time.monotonic() + self._wait_seconds
            if time.monotonic() >= give_up:
                return
            time.sleep(POLL_SECONDS)

    def _call(self, request: Request) -> dict[str, Any]:
        return send_request(self._db, request, dict[str, Any])
