"""Defines `quorlite up`."""

import shlex
import time
from contextlib import closing
from pathlib import Path

import click

from quorlite._local.processes import NodeProcesses
from quorlite._transport.urls import DEFAULT_URL
from quorlite.cli.commands.cluster_directory import CONFIG_NAME, PEER_PORT_OFFSET, claim, configure
from quorlite.cli.common.failure import Failure
from quorlite.cli.common.interrupts import Interrupted
from quorlite.cli.common.terminal import printable

WATCH_SECONDS = 0.1


def _parse_zones(_context: click.Context, _option: click.Parameter, given: str | None) -> list[str]:
    from quorlite.server.config.file import check_zone

    try:
        return [] if given is None else [check_zone(zone.strip()) for zone in given.split(",")]
    except ValueError as problem:
        raise click.BadParameter(f"{problem}.") from None


@click.command()
@click.option(
    "--nodes",
    type=click.IntRange(1, PEER_PORT_OFFSET),
    metavar="N",
    help="How many nodes.  [default: 3, or as many as DIR has]",
)
@click.option(
    "--dir",
    "directory",
    type=click.Path(file_okay=False, path_type=Path),
    default="quorlite-data",
    show_default=True,
    metavar="DIR",
    help="Where the config, the data and the logs go.",
)
@click.option(
    "--port",
    type=click.IntRange(1, 65535),
    default=7401,
    show_default=True,
    metavar="PORT",
    help=f"The first node's HTTP port. Peer ports are {PEER_PORT_OFFSET} higher.",
)
@click.option(
    "--replicas",
    type=click.Choice([1, 3, 5]),
    help="Copies of each shard.  [default: 3, or 1 with under 3 nodes]",
)
@click.option(
    "--zones",
    callback=_parse_zones,
    metavar="A,B,C",
    help="Zones that the nodes take in turn.  [default: none, or those that DIR has]",
)
def up(
    nodes: int | None, directory: Path, port: int, replicas: int | None, zones: list[str]
) -> None:
    """Run a local cluster until Ctrl-C.

    Run again, it reopens the same data.
    """
    directory = directory.absolute()
    with claim(directory):
        urls = configure(directory, nodes, replicas, port, zones)
        processes = NodeProcesses(directory / CONFIG_NAME, directory, urls, with_tokens=True)
        try:
            with closing(processes):
                _start(processes, urls)
                _report_deaths(processes, directory, len(urls))
        except Interrupted:
            click.echo(printable(f"Stopped. The data stays in {directory}."))
        else:
            raise Failure("Every node that this command started has stopped.")


def _start(processes: NodeProcesses, urls: dict[str, str]) -> None:
    processes.start()
    for name, url in urls.items():
        click.echo(f"{name}  {url}  pid {processes.pid(name)}")
    processes.wait_until_healthy()
    click.echo("The cluster is ready. Ctrl-C stops it.")
    if urls["n1"] != DEFAULT_URL:
        click.echo(f"To use it: export QUORLITE_URL={','.join(urls.values())}")


def _report_deaths(processes: NodeProcesses, directory: Path, node_count: int) -> None:
    """Return once every node has ended."""
    reported: set[str] = set()
    while len(reported) < node_count:
        time.sleep(WATCH_SECONDS)
        for name, status in processes.exited().items():
            if name in reported:
                continue
            reported.add(name)
            if processes.was_removed(name):
                click.echo(f"Node {name} has been removed from the cluster.")
                continue
            restart = ["quorlite", "node", "--config", str(directory / CONFIG_NAME)]
            restart += ["--name", name, "--dir", str(directory / name)]
            ending = f"signal {-status}" if status < 0 else f"status {status}"
            click.echo(
                f"Node {name} ended with {ending}; its log is {directory / name}.log. "
                f"To restart it:\n  {shlex.join(restart)}"
            )
