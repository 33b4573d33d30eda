"""Defines the `quorlite` command. Subcommands import what is slow to load only once they run."""

import gc
import io
import os
import sys
from typing import Any

import click

from quorlite.cli.commands import backup as backup_commands
from quorlite.cli.commands import chaos as chaos_commands
from quorlite.cli.commands import cluster as cluster_commands
from quorlite.cli.commands import demo, keys, node, shell, status, up, verify, watch
from quorlite.cli.commands import export as export_command
from quorlite.cli.commands import import_ as import_command
from quorlite.cli.common.failure import EXPECTED_ERRORS, Failure, describe
from quorlite.cli.common.interrupts import unwind_on_signals


class Commands(click.Group):
    """Runs a subcommand, and turns each expected error into a sentence and an exit status."""

    def invoke(self, ctx: click.Context) -> Any:
        unwind_on_signals()
        # By default, one batch of rows would set the collector off many times.
        gc.set_threshold(50_000)
        if isinstance(sys.stdout, io.TextIOWrapper):
            sys.stdout.reconfigure(errors="backslashreplace")  # Keys outgrow a narrow locale.
        try:
            return super().invoke(ctx)
        except EXPECTED_ERRORS as error:
            # Output is flushed as it is printed, so all that is left is what could not be written.
            # Python would try it again at exit, and complain or hang.
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
            raise Failure(describe(error), error) from error


@click.group(
    cls=Commands,
    commands=[
        demo.demo,
        up.up,
        node.node,
        *status.COMMANDS,
        cluster_commands.cluster,
        verify.verify,
        keys.get,
        keys.put,
        keys.delete,
        keys.scan,
        watch.watch,
        shell.shell,
        import_command.import_file,
        export_command.export,
        backup_commands.backup,
        backup_commands.restore,
        chaos_commands.chaos,
    ],
)
@click.version_option(package_name="quorlite", message="quorlite %(version)s")
def main() -> None:
    """Quorlite, a leaderless distributed database.

    To see it work, run `quorlite demo`. To use it, run `quorlite up`.
    """
