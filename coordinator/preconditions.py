"""Checks HTTP's `If-Match` and `If-None-Match`, as an operation of the write's transaction."""

from collections.abc import Container
from dataclasses import dataclass

from quorlite.protocol.errors import PreconditionFailed

# The version that stands for an absent key. No header can name it.
ABSENT = 0


class EveryVersion:
    """Contains what `*` names: any version of a key that exists."""

    def __contains__(self, version: object) -> bool:
        return version != ABSENT


@dataclass(frozen=True, slots=True)
class Precondition:
    """Holds the conditions that a request's headers put on one key's version."""

    key: str
    # The versions that each header names, or None if the request does not have it.
    match: Container[int] | None
    none_match: Container[int] | None

    def check_match(self, version: int) -> None:
        if self.match is not None and version not in self.match:
            raise self._failure("If-Match", version)

    def is_excluded(self, version: int) -> bool:
        """Say whether `If-None-Match` fails, which for a read is no error."""
        return self.none_match is not None and version in self.none_match

    def check(self, version: int) -> None:
        """Refuse a write to a key that has this version, unless both headers hold."""
        self.check_match(version)
        if self.is_excluded(version):
            raise self._failure("If-None-Match", version)

    def _failure(self, header: str, version: int) -> PreconditionFailed:
        state = "is absent" if version == ABSENT else "exists"
        return PreconditionFailed(
            f"{header} does not hold for {self.key!r}, which {state}. Nothing was written."
        )
