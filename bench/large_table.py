"""A table of any size whose rows follow from their numbers, so that its totals can be checked."""

from collections.abc import Iterable
from itertools import chain

from measures import WrongAnswer
from systems import pieces

import quorlite

COLUMNS = "(id INTEGER PRIMARY KEY, customer INTEGER, code TEXT, amount INTEGER, note TEXT)"
ROWS_A_STATEMENT, STATEMENTS_A_REQUEST = 1000, 4
# Rows next to each other in the table are far apart in its indexes.
SCATTER, MODULUS = 2_654_435_761, 2**32
CUSTOMERS = 100_000


def code_of(number: int) -> str:
    return f"{number * SCATTER % MODULUS:08x}"


def row_of(number: int, note_bytes: int) -> tuple[int, int, str, int, str]:
    code = code_of(number)
    return number, int(code, 16) % CUSTOMERS, code, number, code.ljust(note_bytes, "n")


def fill(db: quorlite.Database, table: str, numbers: range, note_bytes: int) -> None:
    def insert(some: Iterable[int]) -> dict[str, object]:
        rows = [row_of(number, note_bytes) for number in some]
        places = ",".join(["(?,?,?,?,?)"] * len(rows))
        values = list(chain.from_iterable(rows))
        return {"op": "sql", "sql": f"INSERT INTO {table} VALUES {places}", "params": values}

    for batch in pieces(numbers, ROWS_A_STATEMENT * STATEMENTS_A_REQUEST):
        db.atomic(map(insert, pieces(batch, ROWS_A_STATEMENT)))


def require_totals(db: quorlite.Database, table: str, numbers: range, added: int = 0) -> None:
    """Check that a table has the rows of these numbers, with so much added to each amount."""
    [found] = db.sql(f"SELECT count(*), total(id), total(amount) FROM {table}").rows
    expected = [len(numbers), sum(numbers), sum(numbers) + added * len(numbers)]
    if list(found) != expected:
        raise WrongAnswer(f"the totals of {table} are {found}, and should be {expected}")
