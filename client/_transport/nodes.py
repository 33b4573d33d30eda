"""Chooses which node a client asks next, and makes one attempt at asking it.

An attempt has no fixed timeout, since a lock wait or a large transaction is rightly slow. While an
answer is late the node is asked for its health on another connection, and only a node that ignores
that as well is given up on. SQL is waited for even past the deadline: the node limits its time.
"""

import math
import time
from collections.abc import Callable
from contextlib import suppress

from quorlite._transport.memory import Memory, Sighting, memory_of
from quorlite._wire import requests
from quorlite._wire.answers import Membership, parse
from quorlite._wire.exchange import (
    Answer,
    NoAnswer,
    NotSent,
    Request,
    TokenRefused,
    Transport,
    WaitForAnswer,
    ask_once,
)
from quorlite.protocol.answers import Empty
from quorlite.protocol.answers.data import ProgressReport, StatementProgress
from quorlite.protocol.errors import Cancelled, QuorliteError, Unauthorized

PROBE_AFTER_SECONDS = 0.5
SILENCE_SECONDS = 2.0
MOST_EARNED_SECONDS = 10.0
# A node answers nothing while it parses a body, so a large one buys it more time.
PARSED_BYTES_PER_SECOND = 2 * 1024 * 1024
# A socket timeout of zero would mean "do not block".
SHORTEST_WAIT_SECONDS = 0.001
# An interruption is held back for this long while its statement is cancelled, again and again.
CANCEL_SECONDS = 2.0
CANCEL_AGAIN_SECONDS = 0.05
# A client must hear of new nodes before the last of those that it knows is removed.
REDISCOVER_SECONDS = 5.0

# This maps the address that a node advertises to its URL, or to None if it must not be used.
Discovery = Callable[[str], str | None]


class Nodes:
    """Tracks the nodes that a client knows, and when each last failed.

    Threads share it without a lock, since each change is a single dict operation.
    """

    def __init__(self, transport: Transport, urls: list[str], discover: Discovery | None) -> None:
        self._transport = transport
        self._discover = discover
        self._given = tuple(urls)
        self._memory = memory_of(self._given) if discover else Memory()
        self._failed_at = dict.fromkeys(urls, 0.0)
        self._identified_at: dict[str, float] = {}
        self._cluster: str | None = None
        # This has the node of each request with SQL that awaits its answer, by statement id.
        self._running: dict[str, str] = {}
        # This is the shortest time for which any node says that it remembers an idempotency key.
        self.idempotency_seconds = math.inf
        # This is told how far a slow statement has got, and None when there is nothing to show.
        self.on_progress: Callable[[StatementProgress | None], None] | None = None

    def known(self) -> list[str]:
        return list(self._failed_at)

    def best(self) -> str:
        """Return the same node while it works, and then the one whose last failure is oldest."""
        return min(self.known(), key=self._failed_at.__getitem__)

    def avoid(self, node: str) -> None:
        """Record that a node has failed, so that the others are tried first."""
        self._failed_at[node] = time.monotonic()
        self._identified_at.pop(node, None)

    async def find_first(self, seconds: float) -> dict[str, NoAnswer]:
        """Try each node until one answers. If none does, return how each failed.

        After the given nodes come those that earlier clients found through them. One of those
        counts only if it is still in the cluster that the given nodes last belonged to.
        """
        memory, seen, expected = self._memory, self._memory.latest, self._cluster
        recalled: list[str] = []
        if self._discover and expected in (None, seen.cluster):
            recalled = [url for url in map(self._discover, seen.addresses) if url]
        silent: dict[str, NoAnswer] = {}
        for node in sorted(dict.fromkeys([*self._given, *recalled]), key=memory.avoids):
            is_given, started = node in self._given, time.monotonic()
            # A node that refuses the token has answered, perhaps for a new cluster.
            if not is_given and any(isinstance(e, TokenRefused) for e in silent.values()):
                continue
            self._cluster = expected if is_given else seen.cluster
            try:
                await self.identify(node, started + seconds)
            except NoAnswer as error:
                memory.note_failure(node, time.monotonic() - started)
                silent[node] = error
                continue
            self._failed_at.setdefault(node, 0.0)
            for other in self.known():
                if other != node and (other in silent or memory.avoids(other)):
                    self.avoid(other)
            return {}
        return silent

    async def identify(self, node: str, deadline: float, silence: float | None = None) -> None:
        """Check that the node belongs to this cluster, and learn the others from it.

        An address that a node advertises can lead somewhere else from here, such as to a local
        cluster on the same port as one reached through a tunnel.
        """
        if (identified_at := self._identified_at.get(node)) is not None:
            if time.monotonic() < identified_at + REDISCOVER_SECONDS or not self._discover:
                return
            # One request asks again, and the others go on meanwhile.
            self._identified_at[node] = time.monotonic()
        try:
            seconds = silence or SILENCE_SECONDS
            answer = await self._ask_with_timeout(node, requests.STATUS, deadline, seconds)
            status = parse(answer, Membership)
        except NoAnswer as error:
            raise NotSent(str(error)) from error
        except Unauthorized as error:
            raise TokenRefused(f"refused this client ({error.message.rstrip('.')})") from error
        except QuorliteError as error:
            raise NotSent(f"did not give its status ({error})") from error
        self._cluster = self._cluster or status.cluster
        if status.cluster not in (None, self._cluster):
            raise NotSent("belongs to another cluster")
        if status.idempotency_seconds is None:
            raise NotSent("runs an older Quorlite, and must be upgraded before its clients")
        self.idempotency_seconds = min(self.idempotency_seconds, status.idempotency_seconds)
        self._identified_at[node] = time.monotonic()
        self._memory.note_answer(node)
        # Only a given node can show that the given URLs now lead to another cluster.
        if status.cluster and (
            node in self._given or status.cluster == self._memory.latest.cluster
        ):
            members = sorted(status.nodes, key=lambda member: not member.up)
            self._memory.latest = Sighting(status.cluster, tuple(m.http for m in members))
        if self._discover:
            for member in status.nodes:
                if url := self._discover(member.http):
                    self._failed_at.setdefault(url, 0.0 if member.up else time.monotonic())

    async def ask(self, node: str, request: Request, deadline: float) -> Answer:
        """Send the request once, and wait for as long as the node shows signs of life."""
        silence = request.silence_seconds or SILENCE_SECONDS
        silence += len(request.body or b"") / PARSED_BYTES_PER_SECOND
        if request.statement_id or request.ends_sql:
            deadline = math.inf
        with self._transport.exchange(node, request, _at_most(silence, deadline)) as wait:
            try:
                if request.statement_id:
                    self._running[request.statement_id] = node
                if request.wait_seconds and (answer := await wait(request.wait_seconds)):
                    return answer
                return await self._wait_while_alive(node, request, wait, silence, deadline)
            except (NoAnswer, GeneratorExit):
                raise
            except BaseException as interruption:
                if request.statement_id:
                    interruption.add_note(await self._cancel(node, request.statement_id, wait))
                raise
            finally:
                self._running.pop(request.statement_id or "", None)

    async def cancel_running(self) -> None:
        """Stop the statements that other threads or tasks are waiting for."""
        deadline = time.monotonic() + CANCEL_SECONDS
        for statement_id, node in self._running.copy().items():
            with suppress(NoAnswer):
                # A request to cancel that overtakes its statement finds nothing, so it is repeated.
                while statement_id in self._running and time.monotonic() < deadline:
                    await self._ask_with_timeout(node, requests.cancel(statement_id), deadline)
                    await self._transport.sleep(CANCEL_AGAIN_SECONDS)

    async def _wait_while_alive(
        self, node: str, request: Request, wait: WaitForAnswer, silence: float, deadline: float
    ) -> Answer:
        alive, probe_after, probes = True, min(PROBE_AFTER_SECONDS, silence), 0
        try:
            while (answer := await wait(_at_most(probe_after, deadline))) is None:
                if time.monotonic() >= deadline:
                    raise NoAnswer("did not answer within the timeout")
                # This comes after one more wait, since the answer may have come during the probe.
                if not alive:
                    raise NoAnswer("does not answer")
                # Leaving a node loses the work that it has done, so long SQL buys it more time.
                earned = min(probes * probe_after, MOST_EARNED_SECONDS) * (deadline == math.inf)
                probes += 1
                alive = await self._is_alive(node, silence + earned, deadline)
                if alive and request.statement_id:
                    await self._report_progress(node, request.statement_id)
        finally:
            if probes and self.on_progress:
                self.on_progress(None)
        return answer

    async def _report_progress(self, node: str, statement_id: str) -> None:
        if self.on_progress:
            # Only the statement's own answer says whether it has failed.
            with suppress(NoAnswer, QuorliteError):
                answer = await self._ask_with_timeout(
                    node, requests.progress(statement_id), math.inf
                )
                self.on_progress(parse(answer, ProgressReport).progress)

    async def _cancel(self, node: str, statement_id: str, wait: WaitForAnswer) -> str:
        """Stop a statement, and say in a sentence what became of it."""
        deadline = time.monotonic() + CANCEL_SECONDS
        with suppress(NoAnswer, QuorliteError):
            # A request to cancel that overtakes its statement finds nothing, so it is repeated.
            while time.monotonic() < deadline:
                await self._ask_with_timeout(node, requests.cancel(statement_id), deadline)
                if answer := await wait(CANCEL_AGAIN_SECONDS):
                    try:
                        parse(answer, Empty)
                    except Cancelled as cancelled:
                        return cancelled.message
                    return "The statement finished before it could be cancelled."
        return "The node did not confirm that the statement was cancelled, so it may have finished."

    async def _is_alive(self, node: str, seconds: float, deadline: float) -> bool:
        try:
            await self._ask_with_timeout(node, requests.HEALTH, deadline, seconds)
        except NoAnswer:
            return False
        return True

    async def _ask_with_timeout(
        self, node: str, request: Request, deadline: float, seconds: float = SILENCE_SECONDS
    ) -> Answer:
        return await ask_once(self._transport, node, request, _at_most(seconds, deadline))


def _at_most(seconds: float, deadline: float) -> float:
    return max(SHORTEST_WAIT_SECONDS, min(seconds, deadline - time.monotonic()))
