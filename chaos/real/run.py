"""Runs chaos on real processes, round after round on one cluster."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from math import ceil
from pathlib import Path
from random import Random

from quorlite.chaos.check.checker import Violation
from quorlite.chaos.check.history import Transaction
from quorlite.chaos.faults.drills import DRILLS, zone_is_lost
from quorlite.chaos.faults.nemesis import FAULTS, SIMULATED_ONLY, Episode
from quorlite.chaos.faults.rounds import Round, Trial
from quorlite.chaos.real.target import real_target
from quorlite.chaos.workloads.clients import WORKLOADS

ROUND_SECONDS = 20
CLIENTS = 8
WORKLOADS_PER_ROUND = 4


@dataclass(frozen=True)
class RunSettings:
    """The settings say what a run on real processes is to do."""

    seconds: float
    nodes: int
    seed: int
    workloads: Sequence[str] = ()
    faults: Sequence[str] = ()
    plant: str | None = None

    @property
    def replicas(self) -> int:
        return 3 if self.nodes >= 3 else 1


@dataclass(frozen=True)
class RunRecord:
    """The record holds what happened in a run, and the violation that ended it, if any."""

    setting: RunSettings
    history: list[Transaction]
    episodes: list[Episode]
    violation: str | None


async def run(setting: RunSettings, directory: Path, say: Callable[[str], None]) -> RunRecord:
    random, violation = Random(setting.seed), None
    rounds = ceil(setting.seconds / ROUND_SECONDS)
    nodes, replicas = setting.nodes, setting.replicas
    async with real_target(directory, nodes, replicas, random, setting.plant) as target:
        trial = Trial(target, random)
        due: list[str] = []
        try:
            for number in range(1, rounds + 1):
                due = due[WORKLOADS_PER_ROUND:] or random.sample(list(WORKLOADS), len(WORKLOADS))
                plan = Round(
                    setting.workloads or due[:WORKLOADS_PER_ROUND],
                    setting.faults or [fault for fault in FAULTS if fault not in SIMULATED_ONLY],
                    setting.seconds / rounds,
                    CLIENTS,
                    concurrent_faults=random.choice((1, 2)),
                    client_rest_seconds=0.01,
                    fault_rest_seconds=1,
                )
                say(f"Round {number} of {rounds}: {', '.join(plan.workloads)}")
                await trial.play(plan, tidy=True)
            drills = (*DRILLS, zone_is_lost) if target.zones else DRILLS
            for drill in drills if replicas > 1 else ():
                say(f"Drill: {drill.__name__.replace('_', ' ')}")
                await drill(trial, random)
        except Violation as failure:
            violation = str(failure)
    return RunRecord(setting, trial.clients.history, trial.nemesis.episodes, violation)
