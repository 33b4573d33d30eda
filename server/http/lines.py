"""Sends an answer whose rows are streamed, no faster than its client reads it."""

import asyncio
import logging
from contextlib import closing

from aiohttp import hdrs, web

from quorlite.server.api.route import NDJSON, Lines
from quorlite.server.host import Host
from quorlite.server.http.connections import Connections
from quorlite.server.http.streaming import write_in_time

log = logging.getLogger("quorlite")


async def send_lines(
    request: web.BaseRequest, lines: Lines, host: Host, connections: Connections
) -> web.StreamResponse:
    """Send the lines and free them. If any is not sent, hang up, so that none looks the last."""
    response = web.StreamResponse(headers={hdrs.CONTENT_TYPE: NDJSON})
    with closing(lines):
        if (transport := request.transport) is None:
            return response
        try:
            await response.prepare(request)
            for piece in lines.pieces:
                if lines.transaction and host.node and host.node.coordinator:
                    host.node.coordinator.transactions.keep_open(lines.transaction)
                connections.unread_answer_bytes += len(piece)
                try:
                    await write_in_time(transport, response, piece, connections.transfer_seconds)
                finally:
                    connections.unread_answer_bytes -= len(piece)
                # A client that keeps up would otherwise never let the loop have a turn.
                await asyncio.sleep(0)
            async with asyncio.timeout(connections.transfer_seconds):
                await response.write_eof()
        except Exception as failure:
            transport.abort()
            if not isinstance(failure, ConnectionError | TimeoutError):
                log.exception("a streamed answer failed")
    return response
