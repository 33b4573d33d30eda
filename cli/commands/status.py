"""Defines `quorlite status`."""

import json

import click

import quorlite
from quorlite.cli.commands.activity import activity, cancel
from quorlite.cli.commands.options import url_option
from quorlite.cli.common.failure import Failure
from quorlite.cli.common.node_table import print_nodes
from quorlite.cli.common.terminal import echo_json, printable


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
        for problem in report["problems"] + report["notices"]:
            if problem != report["problem"]:
                click.echo(printable(problem))
    if not report["can_commit"]:
        raise Failure(f"The node that answered cannot commit. {report['problem']}")
    if not as_json:
        click.echo(printable(report["summary"]))


COMMANDS = [status, activity, cancel]
