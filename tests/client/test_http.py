"""The asyncio client's own HTTP: the framings that a proxy may choose, and its connections."""

import asyncio
import threading
import time

import pytest
import uvloop

import quorlite
from quorlite._wire.exchange import Answer, NoAnswer
from quorlite._wire.http import HEAD_BYTES, AnswerReader

OK = b"HTTP/1.1 200 OK\r\n"
CHUNKED = OK + b"Transfer-Encoding: Chunked\r\n\r\n"
TWO_BYTES = b"Content-Length: 2\r\n\r\n{}"


def read(data, step):
    reader = AnswerReader()
    *early, last = [reader.feed(data[at : at + step]) for at in range(0, len(data), step)]
    assert not any(early)
    return last or reader.end(), reader.is_reusable


@pytest.mark.parametrize("step", [1, 7, 1000])
@pytest.mark.parametrize(
    ("data", "answer", "is_reusable"),
    [
        (OK + TWO_BYTES, Answer(200, b"{}"), True),
        (OK + b"X-Content-Length: 9\r\ncontent-length:2 \r\n\r\n{}", Answer(200, b"{}"), True),
        (b"HTTP/1.1 100 Continue\r\n\r\n" + OK + TWO_BYTES, Answer(200, b"{}"), True),
        (
            CHUNKED + b"1;a=b\r\n{\r\nA\r\n\r\n       }\r\n0\r\nT: 1\r\n\r\n",
            Answer(200, b"{\r\n       }"),
            True,
        ),
        (b"HTTP/1.1 204 No Content\r\n\r\n", Answer(204, b""), True),
        (OK + b"Connection: close\r\n" + TWO_BYTES, Answer(200, b"{}"), False),
        (b"HTTP/1.0 502 Bad Gateway\r\n\r\nsorry", Answer(502, b"sorry"), False),
        (OK + b"Content-Length: 3\r\n\r\n{}", None, False),
        (CHUNKED + b"2\r\n{}\r\n", None, False),
    ],
)
def test_an_answer_is_read_however_it_is_framed_and_cut(data, answer, is_reusable, step):
    assert read(data, step) == (answer, is_reusable)


def test_bytes_after_an_answer_spoil_the_connection():
    assert read(OK + TWO_BYTES + OK, 1000) == (Answer(200, b"{}"), False)


@pytest.mark.parametrize(
    "data",
    [
        b"SSH",
        b"HTTP/1.1 fine\r\n\r\n",
        OK + b"Content-Length: -1\r\n\r\n",
        OK + b"x" * HEAD_BYTES,
        CHUNKED + b"-1\r\n",
        CHUNKED + b"1\r\n{}\r\n",
    ],
    ids=lambda data: repr(data[-24:]),
)
def test_what_is_not_http_is_refused_without_waiting_for_more(data):
    with pytest.raises(NoAnswer, match="not a Quorlite answer"):
        AnswerReader().feed(data)


async def test_an_abandoned_answer_is_not_given_to_the_next_call(proxy, prefix):
    arrived, abandoned = threading.Event(), threading.Event()

    def answer_late(relay):
        arrived.set()
        abandoned.wait()
        relay.answer(*relay.forward())

    async with await quorlite.connect_async(proxy.url, discover=False) as db:
        await db.put(prefix + "a", "a")
        await db.put(prefix + "b", "b")
        proxy.on("GET /v1/kv", answer_late)
        slow = asyncio.create_task(db.get(prefix + "a"))
        await asyncio.to_thread(arrived.wait)
        slow.cancel()
        await asyncio.wait([slow])
        abandoned.set()
        assert await db.get(prefix + "b") == "b"


@pytest.mark.parametrize("loop_is_blocked", [False, True])
async def test_a_connection_is_kept_until_it_has_been_idle(
    proxy, key, monkeypatch, loop_is_blocked
):
    monkeypatch.setattr("quorlite._transport.event_loop_connection.IDLE_SECONDS", 0.3)
    ports = []

    def note_port(relay):
        ports.append(relay.client_address[1])
        relay.answer(*relay.forward())

    proxy.on("GET /v1/kv", note_port, times=3)
    async with await quorlite.connect_async(proxy.url, discover=False) as db:
        await db.get(key)
        await db.get(key)
        time.sleep(0.35) if loop_is_blocked else await asyncio.sleep(0.35)
        await db.get(key)
    assert ports[0] == ports[1] != ports[2]


def test_it_runs_on_uvloop_but_only_on_the_loop_that_connected(cluster, key):
    async def main():
        async with await quorlite.connect_async(cluster.url) as db:
            await db.put(key, "x" * 3_000_000)
            assert await db.get(key) == "x" * 3_000_000
            with pytest.raises(RuntimeError, match="event loop"):
                await asyncio.to_thread(asyncio.run, db.get(key))

    uvloop.run(main())
