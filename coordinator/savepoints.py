"""Keeps a transaction's savepoints, each with what the writes since then have replaced.

A request that fails is undone whole, with its SAVEPOINT, RELEASE and ROLLBACK TO statements. So a
request changes only layers of its own, and what it releases is merged when the next one begins.
"""

from dataclasses import dataclass, field, replace
from typing import Any

from quorlite.protocol import limits
from quorlite.protocol.errors import SqlError, TooLarge
from quorlite.protocol.items import Item, Write, size_of

# This maps each written item to the write that it had before, or to None if it had none.
Replaced = dict[Item, Write | None]


@dataclass(frozen=True, slots=True)
class _Layer:
    """Holds what was replaced between one savepoint and the next."""

    # A layer without a name belongs to the savepoint below it.
    name: bytes | None
    # This is the rest of the transaction's state, as it was at the savepoint.
    state: Any = None
    replaced: Replaced = field(default_factory=dict)


class Savepoints:
    """Is the stack of savepoints. An operation costs as much as the writes that it covers."""

    __slots__ = ("_before", "_depth", "_first_own", "_kept_bytes", "_layers", "_unmerged")

    def __init__(self) -> None:
        self._layers: list[_Layer] = []
        self._depth = self._kept_bytes = 0
        # The running request made the layers from `_first_own` on.
        self._first_own = 0
        # Every layer below this has a name.
        self._unmerged = 0
        self._before: tuple[list[_Layer], int, int] = ([], 0, 0)

    def __bool__(self) -> bool:
        return self._depth > 0

    def begin_request(self) -> None:
        """Set the point that `undo_request` goes back to."""
        if self._depth:
            self._merge_from(self._unmerged)
        else:
            self._layers, self._kept_bytes = [], 0
        self._before = (self._layers.copy(), self._depth, self._kept_bytes)
        self._first_own = self._unmerged = len(self._layers)
        self._layers.append(_Layer(None))

    def undo_request(self) -> None:
        self._layers, self._depth, self._kept_bytes = self._before
        self._unmerged = len(self._layers)
        self.begin_request()

    def note(self, item: Item, earlier: Write | None) -> None:
        """Record what a write replaces. Call it only while there is a savepoint."""
        if item not in (replaced := self._layers[-1].replaced):
            replaced[item] = earlier
            self._kept_bytes += _size(earlier)

    def open(self, name: str, state: Any, most_bytes: int) -> None:
        if self._depth == limits.SAVEPOINT_DEPTH:
            raise TooLarge(
                f"A transaction may have {limits.SAVEPOINT_DEPTH:,} savepoints open; release them."
            )
        if self._kept_bytes > most_bytes:
            raise TooLarge(
                f"A transaction's savepoints may keep {most_bytes:,} bytes of overwritten rows "
                "(transaction_bytes); release them.",
                "transaction_bytes",
            )
        self._layers.append(_Layer(_folded(name), state))
        self._depth += 1

    def release(self, name: str) -> None:
        """Forget the latest savepoint of this name and all later ones, and keep their writes."""
        place = self._find(name)
        released = self._take_from(place)
        self._layers += [replace(layer, name=None) for layer in released]
        self._merge_from(max(place, self._first_own + 1))

    def roll_back_to(self, name: str) -> tuple[Any, Replaced]:
        """Return the state at a savepoint, and the writes to put back. The savepoint stays."""
        place = self._find(name)
        undone = self._take_from(place)
        self._layers.append(replace(undone[0], replaced={}))
        self._depth += 1
        self._first_own = min(self._first_own, place)
        earliest: Replaced = {}
        for layer in reversed(undone):
            earliest |= layer.replaced
            self._kept_bytes -= sum(map(_size, layer.replaced.values()))
        return undone[0].state, earliest

    def _find(self, name: str) -> int:
        wanted = _folded(name)
        for place in reversed(range(len(self._layers))):
            if self._layers[place].name == wanted:
                return place
        raise SqlError(f"no such savepoint: {name[: limits.SHOWN_KEY_BYTES]}")

    def _take_from(self, place: int) -> list[_Layer]:
        taken, self._layers[place:] = self._layers[place:], []
        self._depth -= sum(layer.name is not None for layer in taken)
        self._unmerged = min(self._unmerged, place)
        return taken

    def _merge_from(self, place: int) -> None:
        """Merge each layer from here on that has no name into the one below it."""
        layers = self._layers
        taken, layers[place:] = layers[place:], []
        for layer in taken:
            if layer.name is not None:
                layers.append(layer)
            elif not layers:
                self._kept_bytes -= sum(map(_size, layer.replaced.values()))
            else:
                older, newer = layers[-1].replaced, layer.replaced
                self._kept_bytes -= sum(_size(newer[item]) for item in older.keys() & newer.keys())
                # The smaller is copied, or releasing a deep stack would take quadratic time.
                if len(older) < len(newer):
                    newer |= older
                    layers[-1] = replace(layers[-1], replaced=newer)
                else:
                    older |= {item: was for item, was in newer.items() if item not in older}


def _size(write: Write | None) -> int:
    return size_of(write.values) if write else 0


def _folded(name: str) -> bytes:
    """Return a name as SQLite compares it, which ignores the case of ASCII letters alone."""
    return name.encode().lower()
