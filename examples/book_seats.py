"""Buyers race for a few seats, and no seat is sold twice.

Start a cluster with `quorlite up`, then run `python examples/book_seats.py`.
"""

from concurrent.futures import ThreadPoolExecutor

import quorlite

PREFIX = "example/seat/"
SEATS = 5
BUYERS = 8


@quorlite.transactional
def book(txn: quorlite.Transaction, buyer: int) -> str | None:
    for seat in txn.scan(PREFIX):
        if seat.value is None:
            txn.put(seat.key, {"buyer": buyer})
            return seat.key
    return None


def main() -> None:
    with quorlite.connect() as db, ThreadPoolExecutor(BUYERS) as threads:
        db.atomic({"op": "put", "key": f"{PREFIX}{seat}", "value": None} for seat in range(SEATS))
        bookings = list(threads.map(lambda buyer: book(db, buyer), range(BUYERS)))
    sold = len(set(bookings) - {None})
    print(f"{BUYERS} buyers, {SEATS} seats: {sold} sold, {bookings.count(None)} turned away")


if __name__ == "__main__":
    main()
