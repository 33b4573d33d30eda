"""Defines `quorlite activity` and `quorlite cancel`."""

import json
from collections.abc import Sequence
from typing import Any

import click

import quorlite
from quorlite._blocking.database import send_request
from quorlite._wire.exchange import Request
from quorlite.cli.commands.options import url_option
from quorlite.cli.common.failure import Failure
from quorlite.cli.common.terminal import counted, echo_json, printable, progress_in_words

SHOWN_DEADLOCKS = 5
SHOWN_CHARACTERS = 100


@click.command()
@click.option("--json", "as_json", is_flag=True, help="Print the node's answer as JSON.")
@url_option
def activity(as_json: bool, url: str | None) -> None:
    """List open transactions, lock waits and recent deadlocks."""
    report = _call(url, Request("GET", "/v1/activity"))
    if as_json:
        echo_json(json.dumps(report, indent=2))
        return
    sections = [
        _transactions(report["transactions"]),
        _waits(report["waits"]),
        _index_builds(report["index_builds"]),
        _deadlocks(report["deadlocks"][:SHOWN_DEADLOCKS]),
        _left_out(report),
    ]
    click.echo("\n\n".join("\n".join(map(printable, lines)) for lines in sections if lines))


@click.command()
@click.argument("transaction", metavar="ID")
@url_option
def cancel(transaction: str, url: str | None) -> None:
    """Roll back a transaction that `quorlite activity` lists."""
    body = json.dumps({"id": transaction}).encode()
    if not _call(url, Request("POST", "/v1/activity/cancel", body))["cancelled"]:
        raise Failure(f"{transaction} is already committing, so it is left to finish.")
    click.echo(printable(f"Cancelled {transaction}."))


def _call(url: str | None, request: Request) -> dict[str, Any]:
    with quorlite.connect(url) as db:
        return send_request(db, request, dict[str, Any])


def _transactions(transactions: list[dict[str, Any]]) -> list[str]:
    rows = []
    for each in transactions:
        kind = "transaction" if each["interactive"] else "statement"
        idle = "" if each["idle_seconds"] is None else f" {each['idle_seconds']:,.1f} s"
        progress = f": {progress_in_words(**each['progress'])}" if each["progress"] else ""
        text = " ".join((each["statement"] or "").split())
        rows.append(
            [
                each["id"],
                f"read-only {kind}" if each["read_only"] else kind,
                f"{each['seconds']:,.1f} s",
                each["state"] + idle + progress,
                text[:SHOWN_CHARACTERS] + "..." * (len(text) > SHOWN_CHARACTERS),
            ]
        )
    return _table(["id", "kind", "age", "state", "statement"], rows) or ["No transaction is open."]


def _waits(waits: list[dict[str, Any]]) -> list[str]:
    rows = [
        [
            wait["transaction"],
            f"{wait['seconds']:,.1f} s",
            wait["node"],
            ", ".join(wait["holders"]) or f"queued behind {', '.join(wait['behind'])}",
            _wanted(wait),
        ]
        for wait in waits
    ]
    return _table(["waiter", "waited", "at", "held by", "wants"], rows)


def _index_builds(builds: list[dict[str, Any]]) -> list[str]:
    rows = [[each["node"], each["table"], progress_in_words(**each["progress"])] for each in builds]
    return _table(["node", "table", "progress"], rows)


def _deadlocks(deadlocks: list[dict[str, Any]]) -> list[str]:
    lines = []
    for each in deadlocks:
        lines.append(f"A deadlock {each['seconds_ago']:,.0f} s ago rolled back {each['victim']}:")
        lines += [f"  {wait['transaction']} wanted {_wanted(wait)}" for wait in each["cycle"]]
    return lines


def _left_out(report: dict[str, Any]) -> list[str]:
    lines = [f"Node {node} did not answer, and is left out." for node in report["unreachable"]]
    if report["unlisted"]:
        lines.append(f"Not listed: {counted(report['unlisted'], 'younger row')}.")
    return lines


def _wanted(wait: dict[str, Any]) -> str:
    return f"{wait['lock']} ({'exclusive' if wait['exclusive'] else 'shared'})"


def _table(headings: list[str], rows: Sequence[list[str]]) -> list[str]:
    """Lay a table out without wrapping, so that an id can be copied and a row found by grep."""
    widths = [max(map(len, column)) for column in zip(headings, *rows, strict=True)]
    lines = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in (headings, *rows)]
    return lines if rows else []
