"""Counts the times that a fast way failed, and a slow one that is always right was taken.

The answer is right either way, so nothing else would show a bug in the fast way. The tests and
chaos runs fail on a fallback that is not expected.
"""

import logging
from collections import Counter
from enum import Enum

log = logging.getLogger("quorlite")

UNEXPECTED = "unexpected fallback"


class Fallback(Enum):
    """Names each fast way that can fail, and what is done instead."""

    FRAGMENT = "a fragment failed, so whole tables were fetched"
    ANALYSIS = "a statement was not understood, so whole tables were fetched"
    CONVOY = "a convoy failed, so its members ran alone"


# For the whole process, by kind and by whether it was expected.
counts: Counter[tuple[Fallback, bool]] = Counter()


def expected(kind: Fallback, cause: str) -> None:
    """Note a fallback that data or contention can cause. Each doubling of its count is logged."""
    counts[kind, True] += 1
    if (count := counts[kind, True]).bit_count() == 1:
        log.info("fallback: %s", kind.value, extra={"cause": cause, "count": count})


def unexpected(kind: Fallback, cause: BaseException) -> None:
    """Note a fallback that only a bug can cause."""
    counts[kind, False] += 1
    log.error("%s: %s", UNEXPECTED, kind.value, exc_info=cause)


def count_unexpected() -> int:
    return sum(counts[kind, False] for kind in Fallback)
