"""What ten times the data costs three nodes, and whether they stay flat under load and at rest.

The parts rates, memory, restart and catch-up share one cluster, which is grown from the smaller
size to the larger. Table, soak and idle have their own. With no PART, all run.
"""

import random
import time
from collections.abc import Sequence
from contextlib import ExitStack
from statistics import median

import click
import table_growth
from light_http import post, send_all
from measures import WrongAnswer
from point_rates import KEYS, key_of, overwrite, read, require_overwritten
from processes import CpuMeter, memory_megabytes, wait_until
from results import markdown, rounded
from systems import Quorlite, pieces, value_of
from usage import megabytes_of

from quorlite._wire.exchange import Request
from quorlite.protocol.limits import REPAIR_SECONDS

SIZED_PARTS = ("rates", "memory", "restart", "catch-up")
PARTS = (*SIZED_PARTS, "table", "soak", "idle")
LOADED_AT_ONCE = 50_000
# Drawn afresh from all the keys for each run, and more than a run of puts gets through.
KEYS_IN_A_RUN = 100_000
CATCH_UP_SECONDS = 300
CHECKED_AFTER_CATCH_UP = 1000
SOAK_HISTORY_SECONDS = 5
SOAK_SAMPLES = 12


def some_keys(size: int, count: int) -> list[str]:
    return [key_of(number) for number in random.sample(range(size), min(count, size))]


def fetch(system: Quorlite, keys: Sequence[str]) -> dict[str, str]:
    batches = pieces([{"op": "get", "key": key} for key in keys], 1000)
    answers = send_all(system.ports[0], [post("/v1/atomic", {"ops": ops}) for ops in batches])
    return {item["key"]: item["value"] for answer in answers for item in answer["results"]}


def wait_until_caught_up(system: Quorlite, since: float) -> None:
    """Until every node has finished a round of repair that it began after `since`."""

    def is_caught_up() -> bool:
        # The reports themselves may be a round old.
        lags = [member["lag_seconds"] for member in system.members(0)]
        return None not in lags and max(lags) + REPAIR_SECONDS < time.monotonic() - since

    wait_until(is_caught_up, "the nodes to catch up", CATCH_UP_SECONDS)


def grow(system: Quorlite, numbers: range) -> None:
    for piece in pieces(numbers, LOADED_AT_ONCE):
        system.load({key: value_of(key, "old") for key in map(key_of, piece)})
    wait_until_caught_up(system, time.monotonic())


def rates(system: Quorlite, size: int, rounds: int, seconds: int) -> dict[str, float]:
    puts, gets = [], []
    for number in range(rounds):
        gets.append(read(system, some_keys(size, KEYS_IN_A_RUN), seconds))
        keys, label = some_keys(size, KEYS_IN_A_RUN), f"round {number} at {size}"
        puts.append(overwrite(system, keys, label, seconds))
        require_overwritten(fetch(system, keys), label, puts[-1])
    figures = {}
    for name, loads in (("put", puts), ("get", gets)):
        figures[f"{name}s a second"] = median(load.rate for load in loads)
        figures[f"CPU time for a {name}, µs"] = median(load.cpu_microseconds for load in loads)
    return figures


def restart_seconds(system: Quorlite) -> float:
    name = system.names[-1]
    system.cluster.kill(name)
    started = time.monotonic()
    system.cluster.start(name)
    system.cluster.wait_until_healthy(name)
    return time.monotonic() - started


def catch_up(system: Quorlite, size: int, missed: int) -> dict[str, float]:
    """From when the port opens. A round of repair and its report make a floor of a second."""
    name, label = system.names[-1], f"missed {missed} at {size}"
    wait_until_caught_up(system, time.monotonic())
    system.cluster.kill(name)
    items = {key: value_of(key, label) for key in some_keys(size, missed)}
    system.load(items)
    system.cluster.start(name)
    started, meter = time.monotonic(), CpuMeter(system.pids)
    # It has no lag to report until it has been complete once.
    wait_until(lambda: system.members(-1)[-1]["lag_seconds"] is not None, name, CATCH_UP_SECONDS)
    figures = {
        f"catching up on {len(items):,} writes, s": time.monotonic() - started,
        f"CPU time of all nodes for those {len(items):,}, s": meter.seconds(),
    }
    keys = list(items)[-CHECKED_AFTER_CATCH_UP:]
    own_copies = [Request("GET", f"/v1/kv/{key}?consistency=stale") for key in keys]
    for answer in send_all(system.ports[-1], own_copies):
        if answer["value"] != items[answer["key"]]:
            raise WrongAnswer(f"{name} claims to have caught up, but lacks {answer['key']}")
    return figures


def at_both_sizes(
    parts: Sequence[str], sizes: Sequence[int], missed: Sequence[int], rounds: int, seconds: int
) -> str:
    columns: list[dict[str, float]] = []
    with ExitStack() as stack:
        system = Quorlite(stack)
        for loaded, size in zip((0, *sizes), sizes, strict=False):
            grow(system, range(loaded, size))
            figures = rates(system, size, rounds, seconds) if "rates" in parts else {}
            if "memory" in parts:
                peaks = [memory_megabytes(pid, peak=True) for pid in system.pids]
                figures["a node's peak memory, MB"] = max(peaks)
            if "restart" in parts:
                times = [restart_seconds(system) for _ in range(rounds)]
                figures["from SIGKILL until it can commit again, s"] = median(times)
            if "catch-up" in parts:
                for count in missed:
                    figures |= catch_up(system, size, count)
            columns.append(figures)
    return side_by_side([f"{size:,} keys" for size in sizes], *columns)


def side_by_side(sizes: Sequence[str], small: dict[str, float], large: dict[str, float]) -> str:
    rows = [
        (label, rounded(before), rounded(after), rounded(after / before) if before else "")
        for (label, before), after in zip(small.items(), large.values(), strict=True)
    ]
    return markdown(("3 nodes", *sizes, "ratio"), rows)


def disk_megabytes(system: Quorlite) -> float:
    directories = [system.cluster.directory / name for name in system.names]
    return max(map(megabytes_of, directories))


def soak(seconds: int) -> str:
    samples = min(SOAK_SAMPLES, seconds)
    step = seconds // samples
    rows = []
    with ExitStack() as stack:
        system = Quorlite(stack, {"history_seconds": SOAK_HISTORY_SECONDS})
        grow(system, range(len(KEYS)))
        for sample in range(1, samples + 1):
            load = overwrite(system, KEYS, f"sample {sample}", step)
            memory = max(map(memory_megabytes, system.pids))
            rows.append([*map(rounded, (sample * step, load.rate, memory, disk_megabytes(system)))])
            require_overwritten(fetch(system, KEYS), f"sample {sample}", load)
    header = ("seconds of overwrites", "puts a second", "a node's memory, MB", "its disk, MB")
    return markdown(header, rows)


def idle(seconds: int) -> str:
    with ExitStack() as stack:
        system = Quorlite(stack)
        grow(system, range(len(KEYS)))
        meters = [CpuMeter([pid]) for pid in system.pids]
        time.sleep(seconds)
        shares = [f"{meter.seconds() / seconds:.1%}" for meter in meters]
    return markdown(("idle", *system.names), [("share of a core", *shares)])


COUNT = click.IntRange(1)


@click.command(help=__doc__, context_settings={"show_default": True})
@click.argument("parts", nargs=-1, type=click.Choice(PARTS), metavar="[PART]...")
@click.option("--keys", type=(COUNT, COUNT), default=(100_000, 1_000_000), help="The two sizes.")
@click.option("--rows", type=(COUNT, COUNT), default=(1_000_000, 10_000_000), help="Of the table.")
@click.option("--missed", type=(COUNT, COUNT), default=(500, 50_000), help="Few writes, and many.")
@click.option("--rounds", type=COUNT, default=3, help="Of rates and restarts.")
@click.option("--seconds", type=COUNT, default=4, help="Of each run for a rate.")
@click.option("--soak-seconds", type=COUNT, default=600)
@click.option("--idle-seconds", type=COUNT, default=10)
def main(
    parts: Sequence[str],
    keys: tuple[int, int],
    rows: tuple[int, int],
    missed: tuple[int, int],
    rounds: int,
    seconds: int,
    soak_seconds: int,
    idle_seconds: int,
) -> None:
    parts = parts or PARTS
    if "catch-up" in parts and max(missed) > min(keys):
        raise click.UsageError("Each missed write is to another key, so --missed must fit --keys.")
    if set(parts) & set(SIZED_PARTS):
        print(at_both_sizes(parts, sorted(keys), missed, rounds, seconds), end="\n\n", flush=True)
    if "table" in parts:
        columns = [table_growth.at_size(size, seconds) for size in rows]
        print(side_by_side([f"{size:,} rows" for size in rows], *columns), end="\n\n", flush=True)
    if "soak" in parts:
        print(soak(soak_seconds), end="\n\n", flush=True)
    if "idle" in parts:
        print(idle(idle_seconds))


if __name__ == "__main__":
    main()
