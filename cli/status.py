"""`quorlite status`."""

import json
from typing import Any

import click

import quorlite
from quorlite.cli.activity import activity, cancel
from quorlite.cli.failure import Failure
from quorlite.cli.options import url_option
from quorlite.cli.terminal import echo_json, printable


@click.command()
@click.option("--json", "as_json", is_flag=True, help="Print the node's answer as JSON.")
@url_option
def status(as_json: bool, url: str | None) -> None:
    """Show the cluster's nodes and their health.

    The exit status is 1 if the node that answered cannot commit.
    """
    with quorlite.connect(url) as db:
        report = db.status()
    if as_json:
        echo_json(json.dumps(report, indent=2))
    else:
        print_nodes(report)
        for node in report["nodes"]:
            if node["mended"]:
                click.echo(printable(node["mended"]))
        for problem in report["problems"]:
            if problem != report["problem"]:
                click.echo(printable(problem))
    if not report["can_commit"]:
        raise Failure(f"The node that answered cannot commit. {report['problem']}")
    if not as_json:
        click.echo(printable(report["summary"]))


def print_nodes(report: dict[str, Any]) -> None:
    from rich.console import Console
    from rich.table import Column, Table
    from rich.text import Text

    shards, lag = Column("shards", justify="right"), Column("lag", justify="right")
    table = Table(
        "node", "state", Column("address", overflow="fold"), shards, "council", lag, box=None
    )
    for node in report["nodes"]:
        table.add_row(
            Text(printable(node["name"])),
            (Text("up", "green") if node["up"] else Text("down", "red"))
            + ("" if node["state"] == "member" else f", {node['state']}"),
            Text(printable(node["http"])),
            str(node["shards"]),
            "yes" if node["council"] else "no",
            "-" if node["lag_seconds"] is None else f"{node['lag_seconds']:.1f} s",
        )
    # Printing through click leaves a closed pipe to the one handler that all commands share.
    console = Console()
    with console.capture() as capture:
        console.print(table)
    click.echo(capture.get(), nl=False)


COMMANDS = [status, activity, cancel]
