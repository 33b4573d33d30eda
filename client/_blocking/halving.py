"""Sends a batch of writes in ever smaller parts when the cluster refuses it whole."""

from collections.abc import Callable, Sequence
from typing import TypeVar

from quorlite.protocol.errors import QuorliteError

Write = TypeVar("Write")


def send_halving(
    batch: Sequence[Write],
    send: Callable[[Sequence[Write]], None],
    is_refusal: Callable[[QuorliteError], bool],
) -> None:
    """Send a batch, and if it is refused, send each of its halves in the same way.

    That gets under a limit on size, or finds the one write that is at fault. Its error is raised
    once every write before it has been sent. `is_refusal` must accept only errors that undid the
    whole part, or a write could be applied twice.
    """
    try:
        send(batch)
        return
    except QuorliteError as error:
        if len(batch) == 1 or not is_refusal(error):
            raise
    half = len(batch) // 2
    send_halving(batch[:half], send, is_refusal)
    send_halving(batch[half:], send, is_refusal)
