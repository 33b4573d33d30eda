"""A few seeds of `quorlite chaos sim`, and how the command ends."""

import os
import subprocess
import sys

import pytest

from quorlite.chaos.seeded.run import run_seed
from quorlite.chaos.workloads.clients import WORKLOADS


def sim(*arguments, hash_seed="0"):
    command = [sys.executable, "-m", "quorlite.cli", "chaos", "sim", *arguments]
    environment = os.environ | {"PYTHONHASHSEED": hash_seed}
    return subprocess.run(command, env=environment, capture_output=True, text=True)


@pytest.mark.long
@pytest.mark.parametrize(("first_seed", "workload"), list(enumerate(WORKLOADS, 25)))
def test_each_workload_keeps_the_promises(first_seed, workload):
    """Some seeds keep the cluster down for most of a run, so go on until one has done real work."""
    for seed in range(first_seed, first_seed + 8):
        verdict = run_seed(seed, workloads=[workload])
        assert verdict.violation is None, f"seed {seed}"
        if verdict.outcomes["committed"] > 20 and verdict.faults:
            return
    pytest.fail("No seed committed more than 20 transactions in a run with faults.")


@pytest.mark.long
def test_a_seed_prints_the_same_in_any_process():
    first = sim("--seed", "25", "--runs", "2", hash_seed="1")
    second = sim("--seed", "25", "--runs", "2", "--jobs", "2", hash_seed="2")
    assert (first.returncode, first.stderr, first.stdout) == (0, "", second.stdout)
    assert first.stdout.endswith("No violation.\n")


@pytest.mark.long
def test_a_violation_is_explained_and_exits_with_1():
    ended = sim("--plant", "no-table-locks", "--workload", "sql-ranges", "--runs", "50")
    assert (ended.returncode, ended.stderr) == (1, "")
    assert "VIOLATION: " in ended.stdout


@pytest.mark.long
def test_an_unknown_name_lists_the_known_ones():
    ended = sim("--plant", "nettle")
    assert (ended.returncode, "minority-quorum" in ended.stderr) == (2, True)


@pytest.mark.long
def test_a_sole_node_does_not_spin_on_a_refusal():
    """A range of a dropped index is still locked in this seed, so prepare keeps refusing a row."""
    assert run_seed(1222).violation is None
