"""Tells how long keys have left, by their replicas' timers.

A replica that was away, or got a key late, has a timer that runs long. It learns from the others
how long is left, and until a majority has told it, it asks them whenever a user wants to know.
"""

import asyncio
from collections.abc import Callable, Sequence

from quorlite.nodes.timers import Timers
from quorlite.protocol import limits
from quorlite.protocol.calls import Call, Dispatcher
from quorlite.protocol.deadlines import Deadline
from quorlite.protocol.items import Item
from quorlite.protocol.messages import AskTimers, Remaining, Timer
from quorlite.replication.peers import Peers
from quorlite.replication.placement import Group, Placement, covers, nodes_of


class TimeLeft:
    """Looks up the time left on keys, and keeps this replica's timers in step with its peers'."""

    def __init__(
        self,
        placement: Placement,
        peers: Peers,
        dispatcher: Dispatcher,
        timers: Timers | None,
        wall_micros: Callable[[], int],
    ) -> None:
        """`timers` is None on a node that is not a replica."""
        self._group_of = placement.group_of
        self._peers = peers
        self._timers = timers
        self._wall_micros = wall_micros
        # The number of the last timer that has been compared with each peer's.
        self._compared = {peer: 0 for peer in peers.links if peer != peers.name}
        if timers:
            dispatcher.handle(AskTimers, self._tell_remaining)

    async def of(self, keys: Sequence[tuple[Item, Deadline]], thorough: bool) -> list[float]:
        """Give the seconds that each key has left, which are negative once it is overdue.

        A majority may all have been away. So an answer that is to be stored is `thorough`, and
        waits for every replica that is up.
        """
        timers = [(item.key, item.shard, deadline.started) for item, deadline in keys]
        known: dict[Timer, float] = {}
        to_ask: dict[Group, list[Timer]] = {}
        for count, timer in enumerate(timers, 1):
            if (seconds := self._by_own_timer(timer, thorough)) is None:
                to_ask.setdefault(self._group_of[timer[1]], []).append(timer)
            else:
                known[timer] = seconds
            if count % limits.SLICE_ROWS == 0:
                await asyncio.sleep(0)
        for found in await asyncio.gather(
            *[self._ask(*asked, thorough) for asked in to_ask.items()]
        ):
            known |= found
        # Only a snapshot reads a write whose timers are gone, since it was replaced or has expired.
        now = self._wall_micros()
        return [
            known[timer] if timer in known else deadline.seconds_left_at(now)
            for timer, (_, deadline) in zip(timers, keys, strict=True)
        ]

    async def compare_timers(self) -> None:
        """Compare each new timer with the peers', and shorten those that run long."""
        peers, timers, compared = self._peers, self._timers, self._compared
        while timers and compared:
            await timers.until_any()
            await asyncio.sleep(limits.HEARTBEAT_SECONDS)
            for peer in compared:
                while page := timers.started_after(compared[peer], limits.SLICE_ROWS):
                    shared = [timer for timer in page.values() if peer in self._group_of[timer[1]]]
                    answer = await peers.ask(peer, AskTimers(shared)) if shared else Remaining([])
                    if not isinstance(answer, Remaining):
                        break
                    timers.shorten(shared, answer.seconds)
                    compared[peer] = max(page)
                    if len(page) < limits.SLICE_ROWS:
                        break

    def _to_hear(self, group: Group, thorough: bool) -> list[Group]:
        return [group, *((node,) for node in group if thorough and node in self._peers.up)]

    def _by_own_timer(self, timer: Timer, thorough: bool) -> float | None:
        if not (running := self._timers and self._timers.find(timer)):
            return None
        agreed = {peer for peer, number in self._compared.items() if number >= running.number}
        is_sure = covers(
            self._to_hear(self._group_of[timer[1]], thorough), agreed | {self._peers.name}
        )
        return running.seconds_left if is_sure else None

    async def _ask(self, group: Group, timers: list[Timer], thorough: bool) -> dict[Timer, float]:
        """Give the shortest time that a replica has for each. A `stale` read may reach only one."""
        shortest: dict[Timer, float] = {}
        for start in range(0, len(timers), limits.SLICE_ROWS):
            some = timers[start : start + limits.SLICE_ROWS]
            requests = dict.fromkeys(nodes_of([group]), AskTimers(some))
            replies = await self._peers.poll(requests, self._to_hear(group, thorough))
            for answer in replies.answers.values():
                for timer, seconds in zip(some, answer.seconds, strict=False):
                    if seconds is not None:
                        shortest[timer] = min(seconds, shortest.get(timer, seconds))
        return shortest

    def _tell_remaining(self, request: AskTimers, call: Call) -> None:
        assert self._timers
        found = map(self._timers.find, request.timers)
        call.reply(Remaining([running.seconds_left if running else None for running in found]))
