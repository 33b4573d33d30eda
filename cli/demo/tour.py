"""Runs the steps of `quorlite demo` in order."""

import csv
import itertools
import random
import time
from concurrent.futures import ThreadPoolExecutor

import click

import quorlite
from quorlite.cli.common.failure import Failure
from quorlite.cli.common.node_table import print_nodes
from quorlite.cli.demo.join_tour import join_across_nodes
from quorlite.cli.demo.survival import check_survivors, transfer_through_crashes
from quorlite.cli.formats.file_layout import FileLayout
from quorlite.cli.importer.key_import import import_keys

NODES = 5
ROWS = 5000
TRANSFERS_A_STEP = 50
PREFIX = "part/"


def run_tour() -> None:
    started = time.monotonic()
    _heading(f"1. Start {NODES} nodes: a process and a SQLite database each, and no leader")
    with quorlite.local_cluster(NODES) as cluster, quorlite.connect(cluster.url) as db:
        print_nodes(db.status())

        _heading(f"\n2. Import {ROWS:,} rows of CSV")
        rows = _import_parts(cluster, db)

        _heading("\n3. Break a deadlock that spans nodes")
        _break_deadlock(cluster, db)

        _heading(f"\n4. Move money between shards from {NODES} clients, and crash the nodes")
        outcomes = transfer_through_crashes(cluster, TRANSFERS_A_STEP)

        _heading("\n5. Check what survived")
        check_survivors(db, outcomes, PREFIX, rows)

        _heading("\n6. Join two tables that live on different nodes")
        join_across_nodes(cluster.urls["n1"], PREFIX, rows)
    click.echo(f"\nPassed in {time.monotonic() - started:.0f} s, and the cluster is gone.")
    click.echo("For one of your own, run `quorlite up`.")


def _heading(text: str) -> None:
    click.secho(text, bold=True)


def _import_parts(
    cluster: quorlite.LocalCluster, db: quorlite.Database
) -> dict[str, dict[str, str]]:
    names = ["bolt, hex", 'pipe 1/2"', "hinge", "écrou", "washer\nzinc", "NA", "ねじ"]
    parts = [
        {"id": f"{number:04}", "name": random.choice(names), "stock": str(random.randrange(500))}
        for number in range(ROWS)
    ]
    path = cluster.directory / "parts.csv"
    with path.open("w", encoding="utf-8", newline="") as text:
        writer = csv.DictWriter(text, list(parts[0]))
        writer.writeheader()
        writer.writerows(parts)
    started = time.monotonic()
    with path.open("rb") as file:
        count = import_keys(cluster.url, file, FileLayout("csv"), PREFIX, "id")
    click.echo(f"  {count:,} rows in {time.monotonic() - started:.1f} s, spread by their keys:")
    for part in parts[42:44]:
        key = PREFIX + part["id"]
        place = db.locate(key)
        click.echo(f"  {key} is in shard {place['shard']}, on {', '.join(place['replicas'])}")
    return {PREFIX + part["id"]: part for part in parts}


def _break_deadlock(cluster: quorlite.LocalCluster, db: quorlite.Database) -> None:
    homes = {key: set(db.locate(key)["replicas"]) for key in (f"door/{n}" for n in range(10))}
    left, right = min(
        itertools.combinations(homes, 2), key=lambda pair: len(homes[pair[0]] & homes[pair[1]])
    )
    with (
        quorlite.connect(cluster.urls["n1"]) as through_n1,
        quorlite.connect(cluster.urls["n2"]) as through_n2,
        ThreadPoolExecutor(2) as threads,
    ):
        transactions = {"A": through_n1.transaction(), "B": through_n2.transaction()}
        for name, key in ("A", left), ("B", right):
            transactions[name].put(key, name)
            click.echo(f"  Transaction {name} locks {key} on {', '.join(sorted(homes[key]))}.")
        click.echo("  Each now asks for the other's key.")
        started = time.monotonic()
        endings = {
            name: threads.submit(_finish, transactions[name], key, name)
            for name, key in (("A", right), ("B", left))
        }
    aborted = {name: at for name, ending in endings.items() if (at := ending.result())}
    if len(aborted) != 1:
        raise Failure(f"{len(aborted)} transactions were aborted, where one should have been.")
    [(victim, aborted_at)] = aborted.items()
    [winner] = transactions.keys() - {victim}
    if not db.get(left) == db.get(right) == winner:
        raise Failure(f"Transaction {winner} committed, but the keys do not both say so.")
    click.echo(
        f"  The cycle is found and {victim} aborted in {(aborted_at - started) * 1000:.0f} ms. "
        f"{winner} commits both keys."
    )


def _finish(transaction: quorlite.Transaction, key: str, value: str) -> float | None:
    """Commit, or give the time at which the transaction was chosen to break a deadlock."""
    try:
        with transaction:
            transaction.put(key, value)
    except quorlite.Deadlock:
        return time.monotonic()
    return None
