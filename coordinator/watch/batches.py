"""Encodes commits as watchers are given them: lines of JSON, a batch at a time."""

from bisect import bisect_left
from collections.abc import AsyncIterator, Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import Protocol

from quorlite.protocol import limits

# What Python adds to each change that is kept.
CHANGE_OVERHEAD_BYTES = 200
# A batch ends with the commit that takes it past this.
BATCH_BYTES = 64 * limits.KIB


def line_of(version: int, changes: Iterable[bytes] = ()) -> bytes:
    return b'{"version":%d,"changes":[%s]}' % (version, b",".join(changes))


@dataclass
class EncodedCommit:
    """Holds all the changes of one version as JSON, and their keys in order."""

    version: int
    keys: list[bytes]
    changes: list[bytes]
    _last_line: tuple[int, int, bytes] = (0, 0, b"")

    @cached_property
    def size(self) -> int:
        return sum(2 * len(change) + CHANGE_OVERHEAD_BYTES for change in self.changes)

    def line(self, prefix: bytes) -> bytes | None:
        """Return the line of this commit's changes under a prefix, or None if it has none."""
        keys = self.keys
        start = bisect_left(keys, prefix)
        end = bisect_left(keys, prefix + b"\xff", start) if prefix else len(keys)
        if start == end:
            return None
        # Watchers of one prefix wake one after another, and then share a line.
        if self._last_line[:2] != (start, end):
            self._last_line = (start, end, line_of(self.version, self.changes[start:end]))
        return self._last_line[2]


@dataclass(slots=True)
class ChangeBatch:
    """Holds commits as lines of JSON, and the version through which there is no other."""

    lines: list[tuple[int, bytes]]
    through: int


class ChangeSource(Protocol):
    """Reads the commits to the keys, or to one table. Sources that are equal share a tail."""

    def commits(
        self, prefix: bytes, after: int, through: int
    ) -> AsyncIterator[tuple[list[EncodedCommit], int]]:
        """Give the commits between two versions in pages, each with the version that it reaches."""


def batch_of(commits: Iterable[EncodedCommit], prefix: bytes, through: int) -> ChangeBatch:
    lines, size = [], 0
    for commit in commits:
        if line := commit.line(prefix):
            lines.append((commit.version, line))
            size += len(line)
            if size >= BATCH_BYTES:
                return ChangeBatch(lines, commit.version)
    return ChangeBatch(lines, through)
