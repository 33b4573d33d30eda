"""A service keeps a copy of its settings, and never sees half of a change to them.

Start a cluster with `quorlite up`, then run `python examples/live_configuration.py`.
"""

from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import quorlite

PREFIX = "example/settings/"


def settings(db: quorlite.Database) -> Iterator[dict[str, Any]]:
    """The settings as they are, and again after each commit that changes them."""
    while True:
        # A service that was away for longer than the history reads them afresh.
        with suppress(quorlite.SnapshotTooOld):
            watch = db.watch(PREFIX)
            items = db.scan(PREFIX, as_of=watch.version)
            current = {item.key.removeprefix(PREFIX): item.value for item in items}
            yield dict(current)
            for commit in watch:
                for change in commit.changes:
                    name = change.key.removeprefix(PREFIX)
                    if change.deleted:
                        current.pop(name, None)
                    else:
                        current[name] = change.value
                yield dict(current)


def main() -> None:
    with quorlite.connect() as db:
        db.delete_range(PREFIX)
        db.put(PREFIX + "host", "blue")
        service = settings(db)
        print(next(service))

        with db.transaction() as txn:
            txn.put(PREFIX + "host", "green")
            txn.put(PREFIX + "port", 8443)
        print(next(service))

        db.put(PREFIX + "debug", True, ttl=0.2)
        print(next(service))
        print(next(service))


if __name__ == "__main__":
    main()
