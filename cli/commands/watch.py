"""Defines `quorlite watch`."""

import json
from itertools import islice

import click

import quorlite
from quorlite.cli.commands.options import url_option
from quorlite.cli.common.terminal import echo_json
from quorlite.protocol.sql_values import to_json


@click.command()
@click.argument("prefix_argument", metavar="[PREFIX]", required=False)
@click.option("--prefix", metavar="PREFIX", help="The same as the argument.")
@click.option("--table", metavar="TABLE", help="Watch this table's rows, and not keys.")
@click.option(
    "--after",
    type=click.IntRange(min=0),
    metavar="VERSION",
    help="Begin with the commit after this version, and not now.",
)
@click.option("--limit", type=click.IntRange(min=0), metavar="N", help="Stop after N commits.")
@url_option
def watch(
    prefix_argument: str | None,
    prefix: str | None,
    table: str | None,
    after: int | None,
    limit: int | None,
    url: str | None,
) -> None:
    """Print each commit as a line of JSON, until Ctrl-C."""
    if sum(given is not None for given in (prefix_argument, prefix, table)) > 1:
        raise click.UsageError("Give one prefix, or one table.")
    with quorlite.connect(url) as db:
        commits = db.watch(prefix_argument or prefix or "", table=table, after=after)
        click.echo(f"Watching after version {commits.version}.", err=True)
        for commit in islice(commits, limit):
            changes = ",".join(map(_change_json, commit.changes))
            echo_json(f'{{"version":{commit.version},"changes":[{changes}]}}')


def _change_json(change: quorlite.Change) -> str:
    key = change.key
    if not isinstance(key, str):
        key = {name: to_json(value) for name, value in key.items()}
    rest = '"deleted":true' if change.deleted else f'"value":{change.json}'
    return f'{{"key":{json.dumps(key, ensure_ascii=False, separators=(",", ":"))},{rest}}}'
