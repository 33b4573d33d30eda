"""Chaos catches every planted bug."""

import pytest

from quorlite.chaos.plants import PLANTS, planted
from quorlite.chaos.seeded.run import run_seed
from support import Cluster, add, sql

# Each plant has the workload and faults that catch it most often, and a seed that does.
CATCHES = {
    "minority-quorum": ("registers", "partition", 0),
    "vote-before-fsync": ("model", "power-loss slow-disk kill", 30),
    "early-release": ("append", "delay", 0),
    "no-version-check": ("append", "partition", 3),
    "no-lease-check": ("ranges", "flapping reconnect", 0),
    "reads-do-not-wait": ("model", "delay loss", 22),
    "recovery-aborts": ("registers", "kill", 0),
    "wall-clock-versions": ("registers", "clock", 1),
    "early-collection": ("ranges", "kill", 1),
    "wiped-node-votes": ("model", "wipe partition", 7),
    "no-idempotency": ("append", "delay", 0),
    "stale-sql-replica": ("sql-bank", "flapping one-way", 1),
    "no-table-locks": ("sql-ranges", "delay", 2),
    "trusted-schema": ("views", "reconnect", 0),
    "move-without-copy": ("model", "membership partition", 10),
    "one-replica-feed": ("watch", "partition", 0),
    "expiry-despite-rewrite": ("expiry", "clock", 0),
    "lease-ends-unlocked": ("leases", "delay", 0),
    "first-read-alone": ("registers", "delay", 3),
    "forwarded-twice": ("bank", "reconnect", 0),
    "deferred-rows-unchecked": ("model", "delay", 28),
    "deferred-spans-unchecked": ("model", "clock", 2),
    "deferred-index-unchecked": ("predicates", "clock", 0),
    "no-arrival-check": ("predicates", "delay", 0),
    "span-passes-prepared": ("predicates", "delay", 16),
    "no-row-locks": ("predicates", "delay", 0),
    "listed-rows-ignored": ("predicates", "delay", 0),
    "no-rerun": ("queue", "clock", 0),
    "short-span": ("predicates", "delay", 0),
    "unconfirmed-rows": ("predicates", "flapping one-way", 13),
    "pages-do-not-wait": ("predicates", "delay", 15),
    "ids-by-hand-ignored": ("ids", "delay", 1),
    "new-rows-unchecked": ("unique", "delay", 0),
    "build-misses-writes": ("unique", "delay", 0),
    "parents-not-locked": ("families", "delay", 0),
    "deferred-keys-unchecked": ("families", "delay", 0),
    "triggers-miss-changes": ("families", "delay", 0),
    "copied-unlocked": ("bulk", "delay", 0),
}
# Chance hardly ever finds these, so tests/coordinator/test_shortcuts.py sets each up.
SET_UP = {"early-own-clock", "any-vote-stamps", "vote-clocks-ignored"}
QUICK = ("no-version-check", "no-table-locks")
# A change to the product shifts every trace, and then the pinned seed may miss. About one seed in
# five catches the hardest plants, so the test goes on through this many.
SEEDS = 40


@pytest.mark.parametrize(
    "plant",
    [pytest.param(name, marks=[] if name in QUICK else [pytest.mark.long]) for name in CATCHES],
)
def test_a_planted_bug_is_caught(plant):
    workload, faults, pinned = CATCHES[plant]
    for seed in range(pinned, pinned + SEEDS):
        if violation := run_seed(seed, plant, [workload], faults.split()).violation:
            break
    assert violation, f"{SEEDS} seeds missed it"
    print(f"Seed {seed} catches {plant}: {violation}")
    assert "was raised at" not in violation, "a crash is not a catch"
    without_the_plant = run_seed(seed, None, [workload], faults.split())
    assert without_the_plant.violation is None


def test_every_plant_has_a_pinned_seed():
    assert CATCHES.keys() | SET_UP == PLANTS.keys()


@pytest.mark.parametrize("plant", PLANTS)
def test_every_plant_fits_the_code_that_it_patches(plant):
    with planted(plant), Cluster() as cluster:
        cluster.run(cluster["n1"].atomic(add("k", 1), sql("SELECT * FROM kv")))
        assert cluster.run(cluster["n1"].get("k", "?consistency=stale")) == 1
