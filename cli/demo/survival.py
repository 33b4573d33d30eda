"""Kills the demo's nodes under load, and checks that nothing acknowledged is lost."""

import os
import signal
import time
from collections.abc import Mapping
from typing import Protocol

import click

import quorlite
from quorlite.cli.common.failure import Failure
from quorlite.cli.demo.audit import audit_transfers, audit_values, read_all
from quorlite.cli.demo.transfers import BANK_PREFIX, Transfer, TransferOutcome, Transfers


class DemoCluster(Protocol):
    """Describes a cluster whose nodes the demo can kill and start."""

    urls: dict[str, str]

    def pid(self, name: str) -> int: ...
    def kill(self, name: str) -> None: ...
    def start(self, *names: str) -> None: ...
    def wait_until_healthy(self, *names: str) -> None: ...


def transfer_through_crashes(
    cluster: DemoCluster, transfers_a_step: int
) -> dict[Transfer, TransferOutcome]:
    """Kill each node in turn and then all of them. Transfers must go on after every step."""
    with Transfers(list(cluster.urls.values())) as transfers:
        transfers.wait_for_more(transfers_a_step)
        for name in cluster.urls:
            click.echo(f"  kill -9 {name}: ", nl=False)
            cluster.kill(name)
            killed = time.monotonic()
            transfers.wait_for_more(transfers_a_step)
            seconds = time.monotonic() - killed
            click.echo(f"{transfers_a_step} more transfers in {seconds:.1f} s without it", nl=False)
            cluster.start(name)
            cluster.wait_until_healthy()
            click.echo("; restarted.")

        click.echo(f"  kill -9 all {len(cluster.urls)} at once: ", nl=False)
        # `kill` waits for its node to be gone, which would give the others time to notice.
        for name in cluster.urls:
            os.kill(cluster.pid(name), signal.SIGKILL)
        for name in cluster.urls:
            cluster.kill(name)
        killed = time.monotonic()
        cluster.start()
        cluster.wait_until_healthy()
        click.echo(f"restarted from disk in {time.monotonic() - killed:.1f} s", nl=False)
        transfers.wait_for_more(transfers_a_step)
        click.echo("; transfers go on.")
    tally = transfers.tally()
    counts = ", ".join(f"{tally[outcome]:,} {outcome.value}" for outcome in TransferOutcome)
    click.echo(f"  The clients' own record of the transfers: {counts}.")
    return transfers.outcomes


def check_survivors(
    db: quorlite.Database,
    outcomes: Mapping[Transfer, TransferOutcome],
    prefix: str,
    rows: Mapping[str, object],
) -> None:
    """Check the transfers, and that the `rows` imported under `prefix` read back as written."""
    confirm(
        audit_transfers(outcomes, read_all(db, BANK_PREFIX)),
        "Every acknowledged transfer is there exactly once, and no refused one is.",
        "Every balance matches those transfers.",
    )
    confirm(
        audit_values(rows, read_all(db, prefix)),
        f"All {len(rows):,} imported rows read back as written.",
    )


def confirm(faults: list[str], *claims: str) -> None:
    if faults:
        raise Failure(f"The audit failed ({len(faults):,} in all): {'; '.join(faults[:5])}.")
    for claim in claims:
        click.echo(f"  {click.style('ok', fg='green')}  {claim}")
