"""Times the history checker, and judges Jepsen's list-append histories with it.

uv run python bench/checker.py [FILE.edn ...]
"""

import time
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from itertools import count
from pathlib import Path
from random import Random
from typing import Any

import click
import edn_format

from quorlite.chaos.check.checker import Violation, check
from quorlite.chaos.check.history import Append, Outcome, ReadList, Step, Transaction

LISTS_IN_USE = 10
# The lists in use change this often, by when each has about 30 elements.
TRANSACTIONS_PER_LIST = 25
# A transaction overlaps about this many others.
CLIENTS = 20
OUTCOMES: dict[str, Outcome] = {"ok": "committed", "fail": "failed", "info": "unknown"}


def valid_history(size: int, random: Random) -> list[Transaction]:
    """Transaction `n` takes effect at time `n`, if at all."""
    lists: defaultdict[str, tuple[int, ...]] = defaultdict(tuple)
    history, elements = [], count()
    for number in range(size):
        (outcome,) = random.choices(list(OUTCOMES.values()), (90, 5, 5))
        steps: list[Step] = []
        written: dict[str, tuple[int, ...]] = {}
        for _ in range(random.randint(1, 5)):
            key = str(number // TRANSACTIONS_PER_LIST + random.randrange(LISTS_IN_USE))
            current = written.get(key, lists[key])
            if random.random() < 0.5:
                steps.append(ReadList(key, current))
            else:
                steps.append(Append(key, element := next(elements)))
                written[key] = (*current, element)
        if outcome == "committed" or (outcome == "unknown" and random.random() < 0.5):
            lists.update(written)
        began, ended = (number + sign * random.uniform(0, CLIENTS) for sign in (-1, 1))
        history.append(Transaction(number, began, ended, outcome, steps))
    return history


def stale_read(history: Sequence[Transaction]) -> Transaction:
    """The last transaction misses the first's appends, which puts nearly all on some cycle."""
    steps = (step for txn in history if txn.outcome == "committed" for step in txn.steps)
    key = next(step.key for step in steps if isinstance(step, Append))
    end = max(txn.ended for txn in history)
    return Transaction(len(history), end + 1, end + 2, "committed", [ReadList(key, ())])


def from_edn(text: str) -> list[Transaction]:
    """The events are in real-time order, so an event's position serves as its time."""
    history: list[Transaction] = []
    running: dict[int, Transaction] = {}
    for moment, fields in enumerate(edn_format.loads_all(text, write_ply_tables=False)):
        event = {name.name: value for name, value in fields.items()}
        if not isinstance(event["process"], int):
            continue
        if event["type"].name == "invoke":
            appends = [step for step in _steps(event["value"]) if isinstance(step, Append)]
            history.append(
                Transaction(event.get("index", moment), moment, moment, "unknown", appends)
            )
            running[event["process"]] = history[-1]
            continue
        txn = running.pop(event["process"])
        txn.ended, txn.outcome = moment, OUTCOMES[event["type"].name]
        if txn.outcome == "committed":
            txn.steps = list(_steps(event["value"]))
    return history


def _steps(operations: Iterable[Any]) -> Iterator[Step]:
    for kind, key, value in operations:
        if kind.name not in ("append", "r"):
            raise ValueError(f"{kind} is not an operation of list-append")
        yield (
            ReadList(str(key), tuple(value or ())) if kind.name == "r" else Append(str(key), value)
        )


def judge(title: str, history: Sequence[Transaction]) -> bool:
    began, problem = time.perf_counter(), None
    try:
        check(history)
    except Violation as violation:
        problem = str(violation)
    click.echo(f"{title}: {len(history):,} transactions in {time.perf_counter() - began:.1f} s")
    click.echo(f"{problem or 'No violation.'}\n")
    return problem is None


@click.command()
@click.option("--transactions", type=click.IntRange(100), default=100_000)
@click.argument("files", nargs=-1, type=click.Path(exists=True, dir_okay=False, path_type=Path))
def main(transactions: int, files: Sequence[Path]) -> None:
    """Time generated histories, then judge each of FILES."""
    history = valid_history(transactions, Random(0))
    if not judge("valid", history) or judge("one stale read", [*history, stale_read(history)]):
        raise click.ClickException("That verdict is wrong.")
    for file in files:
        judge(file.name, from_edn(file.read_text(encoding="utf-8-sig")))


if __name__ == "__main__":
    main()
