"""Finds the cycles and their victims in a wait-for graph."""

from collections.abc import Iterable, Mapping

from quorlite.protocol.messages import TxnId, Wait


def find_cycle(edges: Mapping[TxnId, Iterable[TxnId]]) -> list[TxnId]:
    """Return some cycle, or an empty list. The same graph gives the same cycle on every node."""
    finished: set[TxnId] = set()
    for root in sorted(edges):
        # The current path, each step with the edges that it has yet to try.
        path = {root: iter(sorted(edges[root]))}
        while path:
            txn = next(reversed(path))
            blocker = next(path[txn], None)
            if blocker is None:
                finished.add(txn)
                del path[txn]
            elif blocker in path:
                steps = list(path)
                return steps[steps.index(blocker) :]
            elif blocker in edges and blocker not in finished:
                path[blocker] = iter(sorted(edges[blocker]))
    return []


def _may_have_cycle(waiting: dict[TxnId, Wait]) -> bool:
    """Rule a cycle out quickly, by striking out those who wait for nobody who waits."""
    stuck = set(waiting)
    while True:
        before = len(stuck)
        for txn, wait in waiting.items():
            if txn in stuck and stuck.isdisjoint(wait.holders) and stuck.isdisjoint(wait.ahead):
                stuck.remove(txn)
        # Each pass may strike out only one of a long chain, which the full search does better.
        if not stuck or len(stuck) > 0.75 * before:
            return bool(stuck)


def choose_victims(waits: Iterable[Wait]) -> list[Wait]:
    """Choose the youngest transaction of each cycle, until no cycle is left."""
    return [cycle[0] for cycle in find_deadlocks(waits)]


def find_deadlocks(waits: Iterable[Wait]) -> list[tuple[Wait, ...]]:
    """Return each cycle that needs a victim, starting at that victim."""
    waiting = {wait.txn: wait for wait in waits}
    deadlocks: list[tuple[Wait, ...]] = []
    if not _may_have_cycle(waiting):
        return deadlocks
    # Cycles of holders go first. One that merely stands in a queue between two deadlocked
    # transactions is in a cycle too, but aborting it would free nobody.
    for with_queues in (False, True):
        edges = {
            txn: wait.holders + wait.ahead if with_queues else wait.holders
            for txn, wait in waiting.items()
        }
        while cycle := find_cycle(edges):
            youngest = max(cycle, key=lambda txn: (waiting[txn].age, txn))
            start = cycle.index(youngest)
            deadlocks.append(tuple(waiting[txn] for txn in cycle[start:] + cycle[:start]))
            del waiting[youngest], edges[youngest]
    return deadlocks
