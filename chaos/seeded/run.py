"""Makes one simulated run, whose seed picks the cluster, limits, workloads and faults."""

import gc
import signal
import traceback
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from random import Random

import msgspec

from quorlite.chaos.check.checker import Violation
from quorlite.chaos.faults.drills import DRILLS, zone_is_lost
from quorlite.chaos.faults.nemesis import FAULTS, ZONE_OUTAGE
from quorlite.chaos.faults.rounds import Round, Trial
from quorlite.chaos.patching import replaced
from quorlite.chaos.plants import SHOWN_BY, planted
from quorlite.chaos.seeded import rare_paths
from quorlite.chaos.seeded.target import SimulatedTarget
from quorlite.chaos.simulation import Simulation
from quorlite.chaos.workloads.clients import WORKLOADS
from quorlite.coordinator import transaction
from quorlite.nodes import (
    background,
    held_ranges,
    index_build,
    index_reads,
    layout,
    range_reader,
    stand_ins,
    upkeep,
)
from quorlite.protocol import fallbacks, limits
from quorlite.query.analysis import rowids
from quorlite.query.execute import search_locks, searcher
from quorlite.query.rebuild import steps
from quorlite.query.write import backfill, dml, new_entries, row_changes, validation

# Each shape is a number of nodes and a number of replicas.
SHAPES = ((3, 3), (3, 3), (3, 3), (3, 3), (4, 3), (5, 3), (5, 3), (5, 5), (3, 1), (1, 1))
# These have the zone of each node in place of their number. They are large enough for some
# connections to be idle. Some seeds have one, and so does each that is asked for a zone outage.
ZONED_SHAPES = (
    *(("aabbcc", 3), ("abcabc", 3), ("aabbccdd", 3), ("aabbccc", 5)),
    *(("abcccc", 3), ("aaabbb", 3), (("a", "a", "b", "b", "", "", ""), 3)),
)
ZONED_PROBABILITY = 0.15
FAULTY_SECONDS = 3
DRILL_PROBABILITY = 0.4
SEEDS_FOR_ONE_THAT_SPILLS = 4
# Sizes that real data would pass, made small enough for a few rows to.
SMALL_SIZES = (
    (limits, "SLICE_ROWS", 3),
    (limits, "LOG_PAGE_ENTRIES", 5),
    (limits, "CHUNK_BYTES", 64),
    (layout, "INDEX_AT_ONCE_ROWS", 2),
    (layout, "POSTPONE_ROWS", 2),
    (index_build, "LOADED_ROWS", 1),
    (stand_ins, "AT_ONCE_PAGES", 1),
    (upkeep, "LEAST_FREE_PAGES", 0),
    (background, "VISITS_A_STEP", 20),
    (backfill, "BACKFILL_ROWS", 2),
    (dml, "LISTENED_VALUES", 0),
    (rowids, "FEW_ROWS", 1),
    (steps, "PAGE_ROWS", 2),
    (validation, "PAGE_ROWS", 3),
    (new_entries, "STAGED_AT_ONCE", 2),
    (range_reader, "ANSWER_ROWS", 3),
    (searcher, "NEXT_PAGE", 2),
)
# Past any of these, a search reads or locks whole tables. So a seed makes at most one small.
SMALL_BUDGETS = (
    (searcher, "MOST_RANGE_ROWS", 6),
    (search_locks, "MOST_RANGES", 1),
    (transaction, "MOST_RANGE_ROWS", 4),
    (index_reads, "MOST_LISTED", 6),
    (index_reads, "MOST_REPLACED", 1),
    (held_ranges, "MOST_ARRIVALS", 1),
)


@dataclass(frozen=True)
class Verdict:
    """A verdict sums up one seed's run, and gives its violation if there was one."""

    seed: int
    setting: str
    outcomes: Counter[str]
    faults: Counter[str]
    rare_paths: Counter[str]
    # A digest of every message with its moment, and of the history.
    trace: str
    violation: str | None


def ignore_interrupts() -> None:
    """Make a worker process ignore Ctrl-C, since its parent will end it."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)


@contextmanager
def _collector_paused() -> Iterator[None]:
    """Pause the garbage collector, which would only slow a run that is this short."""
    gc.disable()
    try:
        yield
    finally:
        gc.enable()


def run_seed(
    seed: int, plant: str | None = None, workloads: Sequence[str] = (), faults: Sequence[str] = ()
) -> Verdict:
    """Run one seed. It picks the workloads and the faults, unless they are given."""
    random = Random(seed)
    nodes, replicas = random.choice(SHAPES)
    zones: Sequence[str] = ()
    zoning = Random(f"zones {seed}")
    if ZONE_OUTAGE in faults or (not faults and zoning.random() < ZONED_PROBABILITY):
        zones, replicas = zoning.choice(ZONED_SHAPES)
        nodes = len(zones)
    known = [fault for fault in FAULTS if fault != ZONE_OUTAGE]
    workloads = workloads or SHOWN_BY.get(plant or "", ())
    workloads = workloads or random.sample(list(WORKLOADS), random.choice((1, 1, 2)))
    heavy = any(WORKLOADS[name].heavy for name in workloads)
    plan = Round(
        workloads,
        faults
        or random.sample(known, random.choice((2, 4, 8, len(known)))) + [ZONE_OUTAGE] * bool(zones),
        FAULTY_SECONDS,
        clients=random.choice((3, 4) if heavy else (3, 5, 7)),
        concurrent_faults=random.choice((1, 2, 2, 3)),
        client_rest_seconds=random.choice((0.1, 0.2) if heavy else (0.06, 0.12)),
        fault_rest_seconds=random.choice((0.1, 0.3, 0.7)),
    )
    sim = Simulation(
        nodes,
        replicas,
        seed,
        shards=random.choice((nodes, 8, 16)),
        zones=zones,
        history_seconds=random.choice((0.3, 1, 600)),
        idle_transaction_seconds=random.choice((0.6, 2)),
        lock_timeout_seconds=random.choice((0.5, 10)),
        majority_timeout_seconds=random.choice((1, 5)),
    )
    sim.network.latency_seconds = (0.0001, random.choice((0.001, 0.001, 0.01)))
    trials: list[Trial] = []

    async def scenario() -> None:
        trials.append(Trial(SimulatedTarget(sim, random), random))
        await trials[0].play(plan)
        status = await sim.request(sim.names[0], "GET", "/v1/status")
        if status["replicas"] > 1 and random.random() < DRILL_PROBABILITY:
            await random.choice(DRILLS)(trials[0], random)
        await zone_is_lost(trials[0], random)

    violation, fallbacks_before = None, fallbacks.count_unexpected()
    with ExitStack() as stack:
        stack.enter_context(_collector_paused())
        stack.enter_context(planted(plant))
        reached = stack.enter_context(rare_paths.counted())
        for size in SMALL_SIZES if random.random() < 0.3 else ():
            stack.enter_context(replaced(*size))
        if random.random() < 0.25:
            stack.enter_context(replaced(*random.choice(SMALL_BUDGETS)))
        spills = "bulk" in workloads or seed % SEEDS_FOR_ONE_THAT_SPILLS == 3
        if spills and all(WORKLOADS[name].may_spill for name in workloads):
            stack.enter_context(replaced(row_changes, "MOST_UNSPILLED", 3))
        try:
            stack.enter_context(sim).run(scenario())
        except Violation as failure:
            violation = str(failure)
        except Exception as failure:
            place = traceback.extract_tb(failure.__traceback__)[-1]
            violation = f"{failure!r} was raised at {Path(place.filename).name}:{place.lineno}."
        if fallbacks.count_unexpected() > fallbacks_before:
            violation = violation or "A node took an unexpected fallback, which its log shows."
        # Copy the counts now, since closing the simulation ends the calls that are under way.
        reached = +reached
    history = [txn for trial in trials for txn in trial.clients.history]
    sim.network.trace.update(msgspec.json.encode(history))
    in_zones = f" in {len({*zones} - {''})} zones" if zones else ""
    return Verdict(
        seed,
        f"{nodes} nodes{in_zones}, {replicas} replicas, {' and '.join(plan.workloads)}",
        Counter(txn.outcome for txn in history),
        Counter(episode.fault for trial in trials for episode in trial.nemesis.episodes),
        reached,
        sim.network.trace.hexdigest(),
        violation,
    )
