"""Prints the table of a cluster's nodes."""

from typing import Any

import click

from quorlite.cli.common.terminal import printable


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
