"""How late keys expire: a few at a time, and many at once."""

import time
from statistics import median

from measures import Figures, Measure, Row, Trial, WrongAnswer

import quorlite

FEW, MANY = 20, 50_000
TTL_SECONDS = 0.3
LATE = Row("from the end of a ttl until a watcher has the delete, median", "ms")
RATE = Row(f"expiry of {MANY:,} keys that are due at once", "keys/s")


def _lateness(db: quorlite.Database, number: int) -> float:
    watch, sent = db.watch("few/"), time.monotonic()
    db.put(f"few/{number}", 1, ttl=TTL_SECONDS)
    while not next(watch).changes[0].deleted:
        pass
    if (late := time.monotonic() - sent - TTL_SECONDS) < 0:
        raise WrongAnswer("a key expired early")
    return 1000 * late


def expiry(_: Trial) -> Figures:
    with quorlite.local_cluster(3) as cluster, quorlite.connect(cluster.url) as db:
        late = median(_lateness(db, number) for number in range(FEW))
        db.atomic({"op": "put", "key": f"many/{n}", "value": n, "ttl": 3} for n in range(MANY))
        due = time.monotonic() + 3
        time.sleep(3)
        while db.sql("SELECT count(*) FROM kv").rows != [[0]]:
            time.sleep(0.25)
        return {LATE: late, RATE: MANY / (time.monotonic() - due)}


MEASURES = [Measure("expiry", "", [LATE, RATE], expiry, None)]
