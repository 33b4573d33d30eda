"""Reads a statement's compiled program, for what SQLite does not tell a virtual table."""

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from quorlite.query.search.access import Access
from quorlite.query.search.columns import Column, Source
from quorlite.query.search.virtual_tables import access_named

_COMPARISONS = ("Eq", "Ne", "Lt", "Le", "Gt", "Ge")
_AFFINITY_BITS = 0x47
_TEXT, _NUMERIC = ord("B"), ord("C")
_WRITING_P2 = ("Blob", "Int64", "Integer", "Null", "Real", "Rowid", "String8", "Variable")
_WRITING_P3 = (
    *("Add", "Subtract", "Multiply", "Divide", "Remainder", "Concat"),
    *("Column", "Function", "PureFunc"),
)
_LEAVING = ("DecrJumpZero", "Goto", "IfNot", "IdxLE")


class Instruction(NamedTuple):
    address: int
    opcode: str
    p1: int
    p2: int
    p3: int
    p4: Any
    p5: int


def programs(listing: Iterable[tuple[Any, ...]]) -> list[list[Instruction]]:
    """Return a statement's own program, and then those of its triggers."""
    found: list[list[Instruction]] = []
    for row in listing:
        found += [[]] * (row[0] == 0)
        found[-1].append(Instruction(*row[:7]))
    return found


def _filters(program: list[Instruction]) -> list[Instruction]:
    """Return the starts of the loops over stored tables, and not over such as `json_each`."""
    starts = (step for step in program if step.opcode == "VFilter")
    return [step for step in starts if str(step.p4).startswith("[")]


def odd_comparisons(
    program: list[Instruction], column_of: Callable[[int, int], Column]
) -> tuple[set[tuple[int, Source]], set[tuple[int, Source]]]:
    """Return the columns that some comparison converts, and the text ones that it compares as is.

    SQLite offers a virtual table a constraint without saying which affinity it has. Beside a
    numeric column '5.0' equals 5, and beside an untyped one '5' does not. The program must use no
    constraints, so that it shows every comparison. Columns are named by table and source.
    """
    tables = {step.p1: access_named(step.p4).table for step in _filters(program)}
    loaded: dict[int, tuple[int, Column]] = {}
    affinities: dict[int, str] = {}
    converted, mixed = set(), set()

    def compare(register: int, affinity: int) -> None:
        table, column = loaded.get(register, (0, None))
        if column and column.affinity in ("TEXT", "BLOB") and affinity >= _NUMERIC:
            converted.add((table, column.source))
        elif column and column.affinity == "TEXT" and affinity != _TEXT:
            mixed.add((table, column.source))

    for step in program:
        if step.opcode == "VColumn" and step.p1 in tables:
            loaded[step.p3] = (tables[step.p1], column_of(tables[step.p1], step.p2))
        elif step.opcode in ("Copy", "SCopy"):
            for offset in range(step.p3 + 1 if step.opcode == "Copy" else 1):
                loaded.pop(step.p2 + offset, None)
                if step.p1 + offset in loaded:
                    loaded[step.p2 + offset] = loaded[step.p1 + offset]
        elif step.opcode in _COMPARISONS:
            compare(step.p1, step.p5 & _AFFINITY_BITS)
            compare(step.p3, step.p5 & _AFFINITY_BITS)
        elif step.opcode == "Cast":
            loaded.pop(step.p1, None)
        elif step.opcode == "Affinity":
            affinities[step.p1] = step.p4
        elif step.opcode in ("Found", "NotFound"):
            width = int(step.p4 or 1)
            for offset, letter in enumerate(affinities.pop(step.p3, "").ljust(width, "A")):
                compare(step.p3 + offset, ord(letter))
        elif step.opcode in (*_WRITING_P2, *_WRITING_P3):
            loaded.pop(step.p2 if step.opcode in _WRITING_P2 else step.p3, None)
    return converted, mixed


def loops_of(program: list[Instruction]) -> list[tuple[Access, bool]]:
    """Return the access of each loop, and whether SQLite may leave it early, as for a LIMIT.

    This only sizes pages and chooses a plan, so a wrong guess cannot change a result.
    """
    limits = [step.address for step in program if step.opcode == "DecrJumpZero"]
    loops = []
    for start in _filters(program):
        rest = program[start.address + 1 :]
        end = next(step.address for step in rest if (step.opcode, step.p1) == ("VNext", start.p1))
        body = rest[: end - start.address - 1]
        leaves = any(step.opcode in _LEAVING and step.p2 > end for step in body)
        # The rows go to a coroutine's consumer or to a GROUP BY, which has the LIMIT.
        feeds = any(s.opcode == "Yield" or (s.opcode == "IfPos" and s.p2 > end) for s in body)
        loops.append((access_named(start.p4), leaves or (feeds and max(limits, default=0) > end)))
    return loops
