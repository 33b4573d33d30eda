"""Defines `quorlite backup` and `quorlite restore`."""

import time
from pathlib import Path

import click

import quorlite
from quorlite.cli.commands.options import ttl_from_now_option, url_option
from quorlite.cli.common.terminal import counted, printable
from quorlite.cli.common.whole_file import STANDARD_OUTPUT
from quorlite.protocol.answers.cluster import FOREIGN_KEYS_OFF


@click.command()
@click.argument("file", type=click.Path(dir_okay=False, readable=False, allow_dash=True))
@click.option(
    "--from-dir",
    "directories",
    multiple=True,
    type=click.Path(exists=True, file_okay=False, path_type=Path),
    help="Salvage a stopped node's data directory instead. Repeat it for each that is left.",
)
@click.option(
    "--best-effort",
    is_flag=True,
    help="With --from-dir, save what there is even if it is not one whole snapshot.",
)
@url_option
def backup(file: str, directories: tuple[Path, ...], best_effort: bool, url: str | None) -> None:
    """Write one snapshot of the whole database to a SQLite file, without stopping writers.

    FILE may be - for standard output.
    """
    from quorlite.cli.backup.create import back_up_cluster, back_up_directories

    if directories and url:
        raise click.UsageError("Give --from-dir or --url, not both.")
    if best_effort and not directories:
        raise click.UsageError("--best-effort goes with --from-dir.")
    started = time.monotonic()
    if directories:
        rows, version = back_up_directories(directories, file, best_effort)
    else:
        rows, version = back_up_cluster(url, file)
    if file != STANDARD_OUTPUT:
        seconds = time.monotonic() - started
        what = f"{counted(rows, 'row')}, as of version {version},"
        click.echo(printable(f"Backed up {what} to {file} in {seconds:.1f} s."))


@click.command()
@click.argument("file", type=click.Path(exists=True, dir_okay=False, path_type=Path))
@ttl_from_now_option
@url_option
def restore(file: Path, ttl_from_now: bool, url: str | None) -> None:
    """Load a backup into an empty cluster. Run again, it continues where it stopped."""
    from quorlite.cli.backup.reader import open_backup
    from quorlite.cli.backup.restore import Restore
    from quorlite.cli.common.progress import import_bar, progress_bars
    from quorlite.cli.transfer.lifetimes import Countdown

    started, countdown = time.monotonic(), Countdown(ttl_from_now)
    with open_backup(file) as opened:
        with progress_bars() as progress:
            rows = opened.verify(import_bar(progress, None, "Checking"))
        with quorlite.connect(url) as db:
            Restore(db, opened, rows, countdown).run()
    countdown.report()
    if not opened.facts.foreign_keys:
        click.echo(FOREIGN_KEYS_OFF, err=True)
    rows -= countdown.left_out
    seconds = time.monotonic() - started
    what = f"{counted(rows, 'row')}, as of version {opened.facts.version},"
    click.echo(printable(f"Restored {what} from {file} in {seconds:.1f} s."))
