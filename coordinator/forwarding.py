"""Sends small transactions on a contended key to one node, where they share convoys.

Nodes that took turns at the key's lock would each wait out all the others' commits. That node is no
leader: any other may run the same transactions at any time, and does if it is slow or silent.
An idempotency key keeps the two attempts from both committing.

The host runs it only in a convoy, whose waits are short. One that must wait longer is handed back
to its own node, where it can be listed and cancelled.
"""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import replace
from typing import Any, get_args

import msgspec
from msgspec import Raw

from quorlite.coordinator.cluster import Cluster
from quorlite.coordinator.contention import Contention
from quorlite.coordinator.convoys import give_up_seconds
from quorlite.coordinator.operations import Operation, Program
from quorlite.coordinator.outcome import Idempotency, Outcome
from quorlite.protocol import fallbacks, limits
from quorlite.protocol.answers import ErrorDetail
from quorlite.protocol.calls import UNREACHABLE, Call, Dispatcher
from quorlite.protocol.errors import (
    Cancelled,
    CheckFailed,
    ConstraintViolation,
    OutcomeUnknown,
    QuorliteError,
    SqlError,
    error_in,
)
from quorlite.protocol.fallbacks import Fallback
from quorlite.protocol.items import Item
from quorlite.protocol.messages import Claim, Contended, Forward, Forwarded, Reason, Refusal
from quorlite.protocol.operations import RAW_FIELDS, KeyOperation, Model, SqlStatement

# The host gets this many times as long as its convoy waits, and so many round trips to commit.
PATIENCE_FACTOR, COMMIT_ROUND_TRIPS = 1.25, 4
MOST_BYTES = 64 * limits.KIB
# These are stored under the idempotency key, so no other attempt can commit after them.
_RECORDED = (CheckFailed, ConstraintViolation, SqlError, Cancelled)
_HANDED_BACK = Refusal(Reason.BUSY)
_MODELS: dict[str, type[Model]] = {m.__name__: m for m in (*get_args(KeyOperation), SqlStatement)}

RunInConvoy = Callable[[Program, Idempotency], Awaitable[Outcome | None]]
RunAlone = Callable[[Program, Idempotency | None], Awaitable[Outcome]]
ParseSql = Callable[[SqlStatement], Awaitable[Operation]]


class Forwarding:
    """Forwards this node's contended transactions, and runs those that others forward."""

    def __init__(
        self,
        cluster: Cluster,
        contention: Contention,
        run_in_convoy: RunInConvoy,
        run_alone: RunAlone,
    ) -> None:
        self._cluster = cluster
        self._contention = contention
        self._run_in_convoy = run_in_convoy
        self._run_alone = run_alone
        contention.on_wait = self._invite

    def serve(self, dispatcher: Dispatcher, parse: ParseSql, is_ready: Callable[[], bool]) -> None:
        def take(request: Forward, call: Call) -> None:
            if is_ready():
                self._cluster.supervisor.spawn(self._run_for(request, call, parse))
            else:
                call.reply(_HANDED_BACK)

        dispatcher.handle(Forward, take)
        dispatcher.handle(Contended, lambda notice, _: self._contention.note_loss([notice.item]))

    async def run(
        self, program: Program, claims: list[Claim], idempotency: Idempotency | None
    ) -> Outcome | None:
        """Run a program through another node. Return None if it is for this node to run."""
        cluster, peers = self._cluster, self._cluster.peers
        if not ((host := self._host_for(claims)) and (ops := _packed(program.ops))):
            return None
        # No client's key has a line break.
        shared = idempotency or Idempotency("\n{} {} {}".format(*next(cluster.txn_ids)), b"")
        shared = replace(shared, since=(since := cluster.council.reached))
        request = Forward(ops, shared.key, shared.request, since)
        theirs = cluster.supervisor.spawn(peers.ask(host, request))

        async def answer_within(seconds: float) -> Forwarded | Refusal:
            await asyncio.wait([theirs], timeout=seconds)
            return theirs.result() if theirs.done() else UNREACHABLE

        answer = await answer_within(
            PATIENCE_FACTOR * give_up_seconds(cluster, [program])
            + COMMIT_ROUND_TRIPS * peers.delays.of(host)
        )
        if answer != UNREACHABLE:
            return _outcome_in(answer) or await self._run_alone(program, idempotency)
        try:
            return await self._run_alone(program, shared)
        except _RECORDED:
            raise
        except QuorliteError as failure:
            if outcome := _outcome_in(answer := await answer_within(peers.timeout_seconds)):
                return outcome
            if answer == UNREACHABLE:
                raise OutcomeUnknown(
                    f"Node {peers.name} lost {host}, which may have committed the request. "
                    "Repeat it with the same Idempotency-Key."
                ) from failure
            raise

    def _host_for(self, claims: list[Claim]) -> str | None:
        """Return the other node at which transactions with these claims meet, if there is one."""
        wanted = (claim.item for claim in claims if claim.exclusive)
        contended = self._contention.first_to_forward(wanted)
        host = self._host_of(contended) if contended else None
        return None if host == self._cluster.peers.name else host

    def _host_of(self, item: Item) -> str | None:
        peers, replicas = self._cluster.peers, self._cluster.placement.group_of[item.shard]
        prompt = (node for node in replicas if node in peers.up and node not in peers.slow)
        return next(prompt, None)

    def _invite(self, item: Item) -> None:
        """Tell the others of a key that its host has waited for. Whoever won cannot know that."""
        peers = self._cluster.peers
        if self._host_of(item) == peers.name:
            peers.tell(sorted(peers.up - {peers.name}), Contended(item))

    async def _run_for(self, request: Forward, call: Call, parse: ParseSql) -> None:
        try:
            models = [_unpacked(*op) for op in msgspec.msgpack.decode(request.ops)]
            ops = [await parse(op) if isinstance(op, SqlStatement) else op for op in models]
            idempotency = Idempotency(request.key, request.digest, since=request.since)
            outcome = await self._run_in_convoy(Program(self._cluster, ops), idempotency)
        except _RECORDED as failure:
            call.reply(Forwarded(None, msgspec.json.encode(failure.detail)))
        except OutcomeUnknown:
            call.reply(UNREACHABLE)
        except QuorliteError:
            call.reply(_HANDED_BACK)
        except Exception as bug:
            fallbacks.unexpected(Fallback.CONVOY, bug)
            call.reply(UNREACHABLE)
        else:
            call.reply(Forwarded(outcome.version, outcome.results) if outcome else _HANDED_BACK)


def _outcome_in(answer: Forwarded | Refusal) -> Outcome | None:
    """Return the outcome in a final answer, or raise its error."""
    if isinstance(answer, Refusal):
        return None
    if answer.version is None:
        raise error_in(msgspec.json.decode(answer.body, type=ErrorDetail))
    return Outcome(answer.version, answer.body)


def _packed(ops: Sequence[Operation]) -> bytes | None:
    """Encode operations, unless they are too large, or not all of them came from a client."""
    packed = []
    for op in ops:
        model = getattr(op, "request", op)
        name = SqlStatement.__name__ if isinstance(model, SqlStatement) else type(model).__name__
        if name not in _MODELS or not isinstance(model, Model):
            return None
        given = model.model_fields_set.intersection(_MODELS[name].model_fields)
        packed.append((name, {field: _plain(getattr(model, field)) for field in sorted(given)}))
    encoded = msgspec.msgpack.encode(packed)
    return encoded if len(encoded) <= MOST_BYTES else None


def _plain(value: object) -> object:
    if isinstance(value, Model):
        return value.model_dump(exclude_unset=True)
    return bytes(value) if isinstance(value, Raw) else value


def _unpacked(name: str, fields: dict[str, Any]) -> Any:
    raw = {field: Raw(fields[field]) for field in RAW_FIELDS if fields.get(field) is not None}
    return _MODELS[name].model_validate(fields | raw)
