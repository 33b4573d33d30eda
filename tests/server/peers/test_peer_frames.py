"""Bad bytes between nodes end their own connection, and nothing else."""

import asyncio
import hmac
from collections import Counter
from contextlib import ExitStack, suppress
from random import Random

import msgspec
import pytest

from probing import (
    assert_unharmed,
    dial,
    long_running,
    memory_grows_less_than,
    needs_proc,
    seeds,
    until_closed,
)
from quorlite.chaos.sim.network import Interface
from quorlite.protocol import limits
from quorlite.protocol.channel import HEADER, NOTICE, decode_message, header_for
from quorlite.protocol.messages import PEER_PROTOCOL, Done, Heartbeat, Hello, ReadItems
from quorlite.server.peers.handshake import MAGIC
from support import put, scan, simulated

pytestmark = long_running

SETTLE_SECONDS = 0.01


def announcing(length):
    return HEADER.pack(length, length ^ (2**32 - 1), 0)


def framed(body):
    return header_for(body) + body


def encoded(message):
    return msgspec.msgpack.encode((NOTICE, message))


class Caller(asyncio.Protocol):
    closed = False

    def connection_made(self, transport):
        self.transport = transport

    def connection_lost(self, exc):
        self.closed = True


async def call_n1(sim):
    caller = Caller()
    await Interface(sim.network, "caller", sim.scheduler.outside).connect("n1:2", lambda: caller)
    return caller


async def real_messages(sim):
    """One of each kind that a restart and some work put on the wire, and n2's greeting."""
    seen = {}

    def note(source, _, message):
        if source == "n2" or not isinstance(message, Hello):
            seen[type(message)] = encoded(message)

    tap = sim.network.hold(note)
    sim.crash("n3")
    await sim["n2"].script("CREATE TABLE t (a PRIMARY KEY)", "INSERT INTO t VALUES (1.5), (x'00')")
    await sim.restart("n3")
    await (await sim["n2"].begin(scan(), put("k", 1))).commit()
    await sim["n3"].rows("SELECT * FROM t JOIN kv")
    await sim.settled()
    sim.network.release(tap)
    assert len(seen) > 20
    return list(seen.values()), seen[Hello]


def spoiled(random, body):
    at = random.randrange(len(body))
    match random.randrange(6):
        case 0:
            return random.randbytes(random.randrange(40))
        case 1:
            return body[:at]
        case 2:
            return body[:at] + random.choice([b"\x91", b"\x81\x01"]) * 20_000 + body[at:]
        case 3:
            # A list, a map, a string, a blob or an extension that claims four billion of something.
            return (
                body[:at]
                + bytes([random.choice(b"\xdd\xdf\xdb\xc6\xc9"), *b"\xff" * 4])
                + body[at:]
            )
        case _:
            return body[:at] + random.randbytes(random.randint(1, 2)) + body[at + 1 :]


def decoded(body):
    with suppress(msgspec.DecodeError, UnicodeDecodeError, RecursionError):
        return decode_message(body)[1]


@pytest.mark.parametrize("greeted", [False, True])
@simulated()
async def test_spoiled_frames(sim, greeted):
    bodies, greeting = await real_messages(sim)
    node, sent = sim.node("n1"), Counter()
    for seed in seeds(600):
        random = Random(seed)
        body = spoiled(random, random.choice([random.choice(bodies), greeting]))
        message = decoded(body)
        # What still decodes after a greeting is a lie, and so is a greeting from this cluster.
        if message and (
            greeted
            or (isinstance(message, Hello) and message.witnessed != decoded(greeting).witnessed)
        ):
            continue
        most = limits.MESSAGE_BYTES if greeted else limits.GREETING_BYTES
        oversized = announcing(random.randrange(most + 1, 2**32))
        data = framed(greeting) * greeted + (framed(body) if seed % 10 else oversized)
        caller, cut = await call_n1(sim), random.randrange(1, len(data))
        caller.transport.write(data[:cut])
        caller.transport.write(data[cut:])
        await asyncio.sleep(SETTLE_SECONDS)
        assert caller.closed or isinstance(message, Hello | Heartbeat), seed
        sent[caller.closed] += 1
        caller.transport.abort()
    assert sent[True] > len(seeds(600)) / 2
    assert sim.node("n1") is node
    assert node.peers.up == set(sim.names)
    await sim["n1"].put("after", 1)
    await sim.settled()


@pytest.mark.parametrize(
    ("first", "trickle"),
    [(b"", framed(encoded(Heartbeat(True)))), (announcing(10_000), b"\0")],
    ids=["heartbeats", "an endless frame"],
)
@simulated()
async def test_a_caller_that_never_greets_is_not_kept(sim, first, trickle):
    caller = await call_n1(sim)
    for beat in range(limits.DISCONNECT_AFTER_HEARTBEATS + 2):
        caller.transport.write(trickle if beat else first + trickle)
        await asyncio.sleep(limits.HEARTBEAT_SECONDS)
    assert caller.closed


@simulated()
async def test_an_answer_of_the_wrong_kind_ends_only_its_connection(sim):
    await sim["n1"].put("k", 1)
    node, asked = sim.node("n1"), []

    def answer_wrongly(request, call):
        asked.append(request)
        call.reply(Done())

    sim.node("n2")._dispatcher.handle(ReadItems, answer_wrongly)
    sim.network.extra_delay = lambda route: 0.02 * ("n3" in route)
    assert await sim["n1"].get("k") == 1
    assert asked
    assert sim.node("n1") is node


def prove_the_empty_secret(connection):
    connection.sendall(ours := MAGIC + PEER_PROTOCOL.to_bytes(2) + bytes(49))
    openings = ours + connection.recv(len(ours))
    connection.sendall(hmac.digest(b"", b"dialler" + openings, "sha256"))
    assert connection.recv(32) == hmac.digest(b"", b"listener" + openings, "sha256")


@needs_proc
@pytest.mark.parametrize("proven", [False, True])
def test_callers_that_have_not_greeted_share_little_memory(cluster, proven):
    unfinished = framed(bytes(limits.GREETING_BYTES))[:-1]
    most = 2 * limits.UNGREETED_CONNECTIONS * limits.GREETING_BYTES
    with memory_grows_less_than(cluster, most), ExitStack() as stack:
        for _ in range(4 * limits.UNGREETED_CONNECTIONS):
            connection = stack.enter_context(dial(cluster, "peer"))
            if proven:
                prove_the_empty_secret(connection)
            with suppress(ConnectionError):
                connection.sendall(unfinished)
        if proven:
            connection.sendall(b"\0")
        until_closed(connection)
    assert_unharmed(cluster)
