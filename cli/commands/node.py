"""Defines `quorlite node`."""

from functools import partial
from pathlib import Path

import click

import quorlite
from quorlite._transport.urls import node_urls
from quorlite.protocol.catalog import Address
from quorlite.protocol.errors import NotAMember


async def _find_cluster(url: str) -> dict[str, Address]:
    async with await quorlite.connect_async(url) as db:
        nodes = (await db.status())["nodes"]
    return {node["name"]: Address(node["http"], node["peer"]) for node in nodes}


def _parse_dial(
    _context: click.Context, _option: click.Parameter, overrides: tuple[str, ...]
) -> dict[str, str]:
    addresses: dict[str, str] = {}
    for override in overrides:
        peer, _, address = override.partition("=")
        if not peer or not address:
            raise click.BadParameter(f"{override!r} is not of the form n2=HOST:PORT.")
        if peer in addresses:
            raise click.BadParameter(f"{peer!r} is given twice.")
        addresses[peer] = address
    return addresses


@click.command()
@click.option(
    "--config",
    required=True,
    type=click.Path(path_type=Path),
    metavar="FILE",
    help="The cluster's config file.",
)
@click.option("--name", required=True, metavar="NAME", help="Which of its nodes this one is.")
@click.option(
    "--dir",
    "directory",
    required=True,
    type=click.Path(path_type=Path),
    metavar="DIR",
    help="Where this node keeps its data.",
)
@click.option(
    "--dial",
    multiple=True,
    callback=_parse_dial,
    metavar="PEER=HOST:PORT",
    help="Reach a peer at another address than the config gives. May be repeated.",
)
@click.option(
    "--join",
    metavar="URL",
    help="Join the running cluster that has a node at URL. It does no harm at later starts.",
)
# A parent holds the other end of standard input, so the node stops however the parent dies.
@click.option("--stop-with-stdin", is_flag=True, hidden=True)
def node(
    config: Path,
    name: str,
    directory: Path,
    dial: dict[str, str],
    join: str | None,
    stop_with_stdin: bool,
) -> None:
    """Run one node of a cluster."""
    from quorlite.server.process import run_node

    if join is not None:
        # This only checks it. Its scheme may depend on the config, which is not yet read.
        node_urls(join)
    find_cluster = None if join is None else partial(_find_cluster, join)
    try:
        was_removed = run_node(config, name, directory, dial, stop_with_stdin, find_cluster)
    except NotAMember as refusal:
        if not stop_with_stdin:
            raise
        click.echo(refusal, err=True)
        was_removed = True
    # The parent must not take this for a failure, or wait for the node to answer.
    if was_removed and stop_with_stdin:
        raise click.exceptions.Exit(NotAMember.EXIT_STATUS)
