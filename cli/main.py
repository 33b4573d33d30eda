"""The `quorlite` command: its subcommands, and how any of them ends in failure."""

from typing import Any

import click

from quorlite.cli import node
from quorlite.protocol.errors import QuorliteError, StartupError


class Commands(click.Group):
    """Turns the failures that a user can mend into one sentence on standard error."""

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except (QuorliteError, StartupError) as error:
            raise click.ClickException(str(error)) from error


@click.group(cls=Commands, commands=[node.node])
@click.version_option(package_name="quorlite", message="quorlite %(version)s")
def main() -> None:
    """Quorlite, a leaderless distributed database."""
