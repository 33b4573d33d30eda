"""Asks the nodes what they lack and how full their disks are, and puts that in words."""

import asyncio
from collections.abc import Iterator
from typing import Literal

from quorlite.nodes.room import SHORT_HISTORY_SECONDS
from quorlite.protocol import limits
from quorlite.protocol.answers.cluster import CatchingUp, DiskStatus
from quorlite.protocol.messages import AskCondition, Condition, DiskUse, Shortfall
from quorlite.protocol.quantities import size_in_words, time_in_words
from quorlite.server.host import Host
from quorlite.server.reports.margins import is_stalled

# Status waits this long for the nodes' answers, and for one that has just started to catch up.
PATIENCE_SECONDS = 1.5


async def conditions_of(host: Host) -> dict[str, Condition]:
    """Return the condition of each node that is up and answers in time.

    A stored report will not do. That of a node which has just come back is from before it left.
    """
    loop = asyncio.get_running_loop()
    deadline = loop.time() + PATIENCE_SECONDS
    conditions: dict[str, Condition] = {}
    while (node := host.node) and node.coordinator:
        asked = {
            name: node.supervisor.spawn(node.peers.ask(name, AskCondition()))
            for name in sorted(node.peers.up)
            if name not in conditions or _is_unmeasured(conditions[name])
        }
        if asked:
            await asyncio.wait(asked.values(), timeout=deadline - loop.time())
        for name, task in asked.items():
            if task.cancel() or task.cancelled():
                continue
            if isinstance(answer := task.result(), Condition):
                conditions[name] = answer
        is_settled = all(n in conditions and not _is_unmeasured(conditions[n]) for n in asked)
        if is_settled or host.problem() or loop.time() + limits.HEARTBEAT_SECONDS >= deadline:
            break
        await asyncio.sleep(limits.HEARTBEAT_SECONDS)
    return conditions


def _is_unmeasured(condition: Condition) -> bool:
    return condition.shortfall.lacking_bytes is None


def disk_state(use: DiskUse) -> Literal["ok", "low", "full"]:
    return "full" if use.is_full else "low" if use.is_low else "ok"


def disk_status(use: DiskUse) -> DiskStatus:
    return DiskStatus(disk_state(use), use.files, use.free, use.room)


def catching_up(shortfall: Shortfall) -> CatchingUp | None:
    if not shortfall.shards:
        return None
    lacking, pace = shortfall.lacking_bytes, shortfall.bytes_per_second
    if lacking is None or pace is None or pace <= 0 or shortfall.awaits_room:
        return CatchingUp(lacking, pace, None)
    return CatchingUp(lacking, pace, round(lacking / pace, 1))


def sentences(name: str, condition: Condition, can_commit: bool) -> Iterator[str]:
    """Say what is wrong with a node that is up, and what to do about it."""
    use, behind = condition.disk, catching_up(condition.shortfall)
    short = f"keeps only {SHORT_HISTORY_SECONDS} s of history, so that deletes make room"
    if use.is_full:
        yield (
            f"The disk of {name} is full, with {size_in_words(use.free)} free. It refuses writes "
            f"that add data, and {short}. Delete rows, drop a table, or give the disk more room."
        )
    elif use.is_low:
        yield (
            f"The disk of {name} is nearly full. It has room for {size_in_words(use.room)} more, "
            "and will then refuse writes that add data." + f" It {short}." * use.shortens_history
        )
    if condition.sort_failure:
        yield (
            f"{name} cannot sort an index in its TMPDIR ({condition.sort_failure}), and builds no "
            "other meanwhile. Give that directory more room, or drop the index."
        )
    if is_stalled(condition):
        yield f"The disk of {name} takes {condition.sync_seconds:.0f} s to sync. Check it."
    # Without a majority no node can tell what it lacks, and status says so once.
    if behind and (can_commit or behind.lacking_bytes is not None):
        yield _behind_in_words(name, behind, condition.shortfall.awaits_room)


def _behind_in_words(name: str, behind: CatchingUp, awaits_room: bool) -> str:
    if behind.lacking_bytes is None:
        return f"{name} may be behind, and is finding out what it lacks."
    lacks = f"{name} is behind, and lacks about {size_in_words(behind.lacking_bytes)}."
    if awaits_room:
        return f"{lacks} It will catch up once its disk has room."
    if behind.bytes_per_second is None:
        return f"{lacks} It has begun to catch up."
    if behind.seconds_left is None:
        return f"{lacks} It is not gaining. Write less, or check its disk, processor and network."
    return (
        f"{lacks} It gains {size_in_words(behind.bytes_per_second)} a second, and needs about "
        f"{time_in_words(behind.seconds_left)} more."
    )
