"""Prints the table of a cluster's nodes."""

from typing import Any

import click

from quorlite.cli.common.terminal import printable
from quorlite.protocol.quantities import size_in_words


def print_nodes(report: dict[str, Any]) -> None:
    from rich.console import Console
    from rich.table import Column, Table
    from rich.text import Text

    shards, lag = Column("shards", justify="right"), Column("lag", justify="right")
    size, room = Column("size", justify="right"), Column("room", justify="right")
    address = Column("address", overflow="fold")
    zoned = any(node["zone"] for node in report["nodes"])
    names = ["node", "zone"] if zoned else ["node"]
    table = Table(*names, "state", address, shards, "council", lag, size, room, box=None)
    for node in report["nodes"]:
        disk = node["disk"]
        table.add_row(
            Text(printable(node["name"])),
            *[Text(printable(node["zone"] or "-"))] * zoned,
            (Text("up", "green") if node["up"] else Text("down", "red"))
            + ("" if node["state"] == "member" else f", {node['state']}")
            + Text(", behind" * bool(node["behind"]), "yellow")
            + Text(", full" * bool(disk and disk["state"] == "full"), "red"),
            Text(printable(node["http"])),
            str(node["shards"]),
            "yes" if node["council"] else "no",
            "-" if node["lag_seconds"] is None else f"{node['lag_seconds']:.1f} s",
            size_in_words(disk["database_bytes"]) if disk else "-",
            size_in_words(disk["room_bytes"]) if disk else "-",
        )
    # Printing through click leaves a closed pipe to the one handler that all commands share.
    console = Console()
    with console.capture() as capture:
        console.print(table)
    click.echo(capture.get(), nl=False)
