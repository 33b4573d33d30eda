"""Only a node with the secret, the version and a good certificate gets a connection."""

import asyncio
import functools
import socket
import threading

import pytest
import trustme
import uvloop
from protected import write_certificates

from quorlite._local.cluster import free_addresses
from quorlite.protocol.addresses import split_address
from quorlite.protocol.errors import PeerRefused
from quorlite.protocol.messages import PEER_PROTOCOL
from quorlite.server.config.file import TlsConfig
from quorlite.server.config.tls import load_tls
from quorlite.server.peers import network as peer_network
from quorlite.server.peers.handshake import MAGIC, PROOF_BYTES, Handshake
from quorlite.server.peers.network import PeerNetwork
from quorlite.server.runtime.tcp import TcpNetwork

SECRET, OTHER = b"the secret", b"another secret"
OPENING_BYTES = 59


def on_uvloop(test):
    """As a node runs. TLS and the handing over of a transport are the loop's own code."""
    return functools.wraps(test)(lambda **arguments: uvloop.run(test(**arguments)))


class End(asyncio.Protocol):
    """It speaks at once, so that its first words travel with the last of the handshake."""

    def __init__(self, ends):
        self.heard = asyncio.get_running_loop().create_future()
        ends.append(self)

    def connection_made(self, transport):
        self.transport = transport
        transport.write(b"hello")

    def data_received(self, data):
        self.heard.set_result(data)


class Node:
    def __init__(self, *secrets, tls=None, advertised=None):
        self.network = PeerNetwork(TcpNetwork(), Handshake(secrets, tls), advertised or {})
        self.address, self.ends = next(free_addresses()), []

    async def __aenter__(self):
        self.stop = await self.network.listen(self.address, lambda: End(self.ends))
        return self

    async def __aexit__(self, *_):
        self.stop()
        for end in self.ends:
            end.transport.abort()

    async def dial(self, address):
        await self.network.connect(address, lambda: End(self.ends))
        assert await self.ends[-1].heard == b"hello"

    async def call(self, data=b""):
        reader, writer = await asyncio.open_connection(*split_address(self.address))
        writer.write(data)
        return reader, writer


async def serve(handler):
    server = await asyncio.start_server(handler, "127.0.0.1", 0)
    return server, f"127.0.0.1:{server.sockets[0].getsockname()[1]}"


def warnings(caplog):
    return [record.getMessage() for record in caplog.records]


@pytest.fixture
def tls(tmp_path):
    authority = trustme.CA()

    def make(host="127.0.0.1", signer=None):
        write_certificates(tmp_path, {"n": host}, authority, signer)
        files = TlsConfig(ca_file="ca.pem", cert_file="n.pem", key_file="n.key")
        return load_tls(files, tmp_path, "n")

    return make


@pytest.mark.parametrize("with_tls", [False, True])
@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        ([], []),
        ([SECRET], [SECRET]),
        ([SECRET], [SECRET, OTHER]),
        ([OTHER, SECRET], [SECRET, OTHER]),
    ],
    ids=["no secret", "one", "a new one added", "the new one put first"],
)
@on_uvloop
async def test_nodes_that_agree_talk_both_ways(ours, theirs, with_tls, tls, caplog):
    settings = tls() if with_tls else None
    async with Node(*ours, tls=settings) as one, Node(*theirs, tls=settings) as other:
        await one.dial(other.address)
        assert await other.ends[0].heard == b"hello"
        await other.dial(one.address)
    assert warnings(caplog) == []


MISMATCHES = {
    "secret": (lambda tls: (Node(SECRET), Node(OTHER)), "cluster secret", "cluster secret"),
    "no secret": (lambda tls: (Node(), Node(SECRET)), "cluster secret", "cluster secret"),
    "secret under TLS": (
        lambda tls: (Node(SECRET, tls=tls()), Node(OTHER, tls=tls())),
        *("cluster secret", "cluster secret"),
    ),
    "TLS here": (lambda tls: (Node(tls=tls()), Node()), "has no TLS", "this node has not"),
    "TLS there": (lambda tls: (Node(), Node(tls=tls())), "this node has not", "has no TLS"),
    "our authority": (
        lambda tls: (Node(tls=tls(signer=trustme.CA())), Node(tls=tls())),
        *("this node's certificate", "certificate is not accepted"),
    ),
    "their authority": (
        lambda tls: (Node(tls=tls()), Node(tls=tls(signer=trustme.CA()))),
        *("certificate is not accepted", None),
    ),
    "their name": (lambda tls: (Node(tls=tls()), Node(tls=tls("other.test"))), "mismatch", None),
}


@pytest.mark.parametrize("mismatch", MISMATCHES)
@on_uvloop
async def test_a_mismatch_is_refused_and_logged_once(mismatch, tls, caplog):
    make, we_say, they_say = MISMATCHES[mismatch]
    one, other = make(tls)
    async with one, other:
        for _ in range(4):
            with pytest.raises(PeerRefused, match=we_say) as refused:
                await one.dial(other.address)
    assert one.ends == other.ends == []
    ours = [line for line in warnings(caplog) if other.address in line]
    theirs = [line for line in warnings(caplog) if line not in ours]
    assert ours == [str(refused.value)]
    assert [they_say in line for line in theirs] == ([True] if they_say else [])
    assert SECRET.decode() not in caplog.text


@on_uvloop
async def test_both_ends_name_the_versions(caplog):
    newer = MAGIC + (PEER_PROTOCOL + 1).to_bytes(2)
    named = (
        f"version {PEER_PROTOCOL + 1} of the peer protocol, and this node version {PEER_PROTOCOL}"
    )
    server, address = await serve(lambda _, writer: writer.write(newer))
    async with Node() as node:
        with pytest.raises(PeerRefused, match=named):
            await node.dial(address)
        reader, _ = await node.call(newer)
        assert (await reader.read()).startswith(MAGIC + PEER_PROTOCOL.to_bytes(2))
    server.close()
    assert [named in line for line in warnings(caplog)] == [True, True]


@on_uvloop
async def test_a_certificate_names_the_advertised_host_and_not_a_detour(tls):
    other = Node(tls=tls("db2.test"))
    async with other, Node(tls=tls(), advertised={other.address: "db2.test:7501"}) as one:
        await one.dial(other.address)


@on_uvloop
async def test_a_recorded_handshake_has_no_secret_and_opens_nothing():
    async def relay(near_reader, near_writer):
        far_reader, far_writer = await other.call()
        for count in (OPENING_BYTES, PROOF_BYTES):
            far_writer.write(question := await near_reader.readexactly(count))
            near_writer.write(answer := await far_reader.readexactly(count))
            said.append((question, answer))
        near_writer.write(b"hello")

    async def replay(reader, writer):
        for question, answer in said:
            await reader.readexactly(len(question))
            writer.write(answer)

    said = []
    async with Node(SECRET) as one, Node(SECRET) as other:
        recorder, address = await serve(relay)
        await one.dial(address)
        (opening, _), (proof, _) = said
        assert SECRET not in b"".join(map(b"".join, said))

        reader, _ = await other.call(opening + proof)
        assert (await reader.read())[OPENING_BYTES:] == bytes(PROOF_BYTES)
        player, address = await serve(replay)
        with pytest.raises(PeerRefused, match="secret"):
            await one.dial(address)
        assert len(one.ends) == len(other.ends) == 1
    recorder.close()
    player.close()


@on_uvloop
async def test_a_proof_cannot_be_sent_back_nor_got_from_the_node_itself():
    async def mirror(reader, writer):
        opening = await reader.readexactly(OPENING_BYTES)
        writer.write(opening[:11] + bytes(16) + opening[27:])
        writer.write(await reader.readexactly(PROOF_BYTES))

    server, address = await serve(mirror)
    async with Node(SECRET) as node:
        with pytest.raises(PeerRefused, match="secret"):
            await node.dial(address)
        with pytest.raises(PeerRefused, match="itself"):
            await node.dial(node.address)
        assert node.ends == []
    server.close()


@on_uvloop
async def test_bytes_sent_before_tls_are_not_taken_for_its_own(tls):
    async with Node(tls=tls()) as node:
        opening = MAGIC + PEER_PROTOCOL.to_bytes(2) + b"\1" + bytes(48)
        reader, _ = await node.call(opening + bytes(PROOF_BYTES))
        async with asyncio.timeout(peer_network.HANDSHAKE_SECONDS / 2):
            assert len(await reader.read()) == OPENING_BYTES


@on_uvloop
async def test_silent_callers_make_way_and_run_out_of_time(monkeypatch):
    monkeypatch.setattr(peer_network, "UNPROVEN_CONNECTIONS", 3)
    monkeypatch.setattr(peer_network, "HANDSHAKE_SECONDS", 3600)
    async with Node(SECRET) as one, Node(SECRET) as other:
        silent = [await other.call(MAGIC) for _ in range(3)]
        await one.dial(other.address)
        assert await silent[0][0].read() == b""
        assert not silent[1][0].at_eof()
        monkeypatch.setattr(peer_network, "HANDSHAKE_SECONDS", 0.05)
        reader, _ = await other.call(MAGIC)
        assert await reader.read() == b""
    assert await silent[1][0].read() == b""


@on_uvloop
async def test_a_name_is_looked_up_at_every_dial(monkeypatch, caplog):
    known, look_up = {}, socket.getaddrinfo

    def resolve(host, *arguments, **options):
        if host not in known:
            raise socket.gaierror(socket.EAI_NONAME, "unknown")
        return [each for ip in known[host] for each in look_up(ip, *arguments, **options)]

    monkeypatch.setattr(socket, "getaddrinfo", resolve)
    async with Node() as one, Node() as other:
        address = other.address.replace("127.0.0.1", "db2.test")
        for _ in range(2):
            for _ in range(3):
                with pytest.raises(PeerRefused, match="does not resolve"):
                    await one.dial(address)
            known["db2.test"] = ["::1", "127.0.0.1"]
            for _ in range(4):
                await one.dial(address)
            known.clear()
    assert len(warnings(caplog)) == 2


@on_uvloop
async def test_dials_that_give_up_share_one_slow_lookup(monkeypatch):
    asked, released, look_up = [], threading.Event(), socket.getaddrinfo

    def resolve(host, *arguments, **options):
        asked.append(host)
        released.wait()
        return look_up("127.0.0.1", *arguments, **options)

    monkeypatch.setattr(socket, "getaddrinfo", resolve)
    async with Node() as one, Node() as other:
        address = other.address.replace("127.0.0.1", "slow.test")
        for _ in range(3):
            with pytest.raises(TimeoutError):
                await asyncio.wait_for(one.dial(address), 0.01)
        asyncio.get_running_loop().call_soon(released.set)
        await one.dial(address)
    assert asked == ["slow.test"]


@on_uvloop
async def test_ipv6(tls):
    try:
        socket.create_server(("::1", 0), family=socket.AF_INET6).close()
    except OSError:
        pytest.skip("this machine has no IPv6")
    other = Node(tls=tls("::1"))
    other.address = other.address.replace("127.0.0.1", "[::1]")
    async with Node(tls=tls()) as one, other:
        await one.dial(other.address)
