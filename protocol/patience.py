"""Says how long a silent node is waited for on behalf of one transaction.

Nobody can tell a node that has stalled from one that is gone. Giving up on it costs a transaction
the work that it has done, so the wait is in proportion to that, and a short one gets none.
"""

from quorlite.protocol import limits


def patience_seconds(held_seconds: float) -> float:
    """Return the wait for a transaction that has held locks for so long."""
    earned = limits.PATIENCE_FACTOR * (held_seconds - limits.SHORT_TRANSACTION_SECONDS)
    return min(max(earned, 0), limits.MOST_PATIENCE_SECONDS)
