"""Runs the handshake with which two nodes begin a connection, before any message.

    dialler    MAGIC, protocol version, whether it has TLS, its process's id, a nonce
    listener   the same
    both       mutual TLS, if they have it
    dialler    HMAC(secret, "dialler" + both openings)
    listener   HMAC(secret, "listener" + both openings), or zeros if the dialler's was wrong

A proof covers the other end's nonce, so it cannot be replayed, and names its role, so it cannot be
sent back. The dialler proves first: whoever merely connects gets nothing to guess the secret from.
Only TLS protects what follows from somebody who can change the packets between two nodes.
"""

import hmac
import secrets
import ssl
import struct
from collections.abc import Sequence

from quorlite.protocol.credentials import CLUSTER_SECRET_VARIABLE
from quorlite.protocol.messages import PEER_PROTOCOL
from quorlite.server.config.tls import Tls
from quorlite.server.peers.wire import HandshakeWire

# Every later version must begin in the same way, so that each can name the other's.
MAGIC = b"quorlite"
_VERSION = struct.Struct("!H")
_TERMS = struct.Struct("!?16s32s")
PROOF_BYTES = 32

_WRONG_SECRET = (
    f"it has another cluster secret. Give every node the same {CLUSTER_SECRET_VARIABLE} or "
    "cluster_secret_file"
)


class Mismatch(Exception):
    """Says why the other end was refused. Its message continues a sentence that names that end."""


class Handshake:
    """Checks that the other end speaks this protocol and knows the cluster secret."""

    def __init__(self, cluster_secrets: Sequence[bytes], tls: Tls | None) -> None:
        """Prove the first of the secrets, and accept any. With none, the secret is empty."""
        self._secrets = cluster_secrets or [b""]
        self._tls = tls
        self._process = secrets.token_bytes(16)

    async def dial(self, wire: HandshakeWire, host: str) -> None:
        """Run the caller's side. `host` is the name that the other end's certificate must have."""
        wire.write(ours := self._opening())
        if await wire.read(len(MAGIC)) != MAGIC:
            raise Mismatch("it is not a Quorlite node's peer port. Check the address")
        openings = ours + await self._read_opening(wire, await wire.read(_VERSION.size))
        try:
            if self._tls:
                await _secure(wire, self._tls.dialling, host)
            wire.write(self._proof(b"dialler", openings))
            proof = await wire.read(PROOF_BYTES)
        except OSError:
            if not self._tls:
                raise
            raise Mismatch(
                "it hung up during TLS, as it does if it does not trust this node's certificate. "
                "Its own log has the reason"
            ) from None
        self._check(proof, b"listener", openings)

    async def accept(self, wire: HandshakeWire) -> None:
        if await wire.read(len(MAGIC)) != MAGIC:
            raise ConnectionAbortedError
        version, ours = await wire.read(_VERSION.size), self._opening()
        try:
            openings = await self._read_opening(wire, version) + ours
        finally:
            # Even after a mismatch, so that both logs can name it.
            wire.write(ours)
        if self._tls:
            await _secure(wire, self._tls.accepting, None)
        try:
            self._check(await wire.read(PROOF_BYTES), b"dialler", openings)
        except Mismatch:
            wire.write(bytes(PROOF_BYTES))
            raise
        wire.write(self._proof(b"listener", openings))

    def _opening(self) -> bytes:
        terms = _TERMS.pack(self._tls is not None, self._process, secrets.token_bytes(32))
        return MAGIC + _VERSION.pack(PEER_PROTOCOL) + terms

    async def _read_opening(self, wire: HandshakeWire, version: bytes) -> bytes:
        if (number := int.from_bytes(version)) != PEER_PROTOCOL:
            raise Mismatch(
                f"it speaks version {number} of the peer protocol, and this node version "
                f"{PEER_PROTOCOL}. Run the same release of Quorlite on both"
            )
        terms = await wire.read(_TERMS.size)
        has_tls, process, _ = _TERMS.unpack(terms)
        if has_tls != (self._tls is not None):
            lacking = "it has TLS and this node has not" if has_tls else "it has no TLS"
            raise Mismatch(f"{lacking}. Give every node a [tls] table, or none")
        # Otherwise whoever this node dials could have its own listener work out the proofs.
        if process == self._process:
            raise Mismatch("it is this node itself. Check the address")
        return MAGIC + version + terms

    def _proof(self, role: bytes, openings: bytes) -> bytes:
        return hmac.digest(self._secrets[0], role + openings, "sha256")

    def _check(self, proof: bytes, role: bytes, openings: bytes) -> None:
        valid = (hmac.digest(secret, role + openings, "sha256") for secret in self._secrets)
        if not any(hmac.compare_digest(proof, expected) for expected in valid):
            raise Mismatch(_WRONG_SECRET)


async def _secure(wire: HandshakeWire, context: ssl.SSLContext, host: str | None) -> None:
    try:
        await wire.start_tls(context, host)
    except ssl.SSLCertVerificationError as failure:
        raise Mismatch(
            f"its certificate is not accepted ({failure.verify_message.rstrip('.')}). It must be "
            "signed by ca_file, in date, and name the host of the node's `peer` address"
        ) from None
    except ssl.SSLError as failure:
        raise Mismatch(f"TLS failed ({failure.reason}). Check both nodes' [tls] files") from None
