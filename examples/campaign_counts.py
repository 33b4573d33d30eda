"""Ad events stream in from several writers, and a materialized view keeps their counts.

Start a cluster with `quorlite up`, then run `python examples/campaign_counts.py`.
"""

from concurrent.futures import ThreadPoolExecutor
from random import Random

import quorlite

WRITERS, BATCHES, BATCH_EVENTS = 3, 6, 200
PER_MINUTE = """
    SELECT campaign, kind, country, seconds / 60 AS minute,
           count(*) AS events, count(DISTINCT user) AS users
    FROM ad_events GROUP BY campaign, kind, country, minute
"""


def ingest(db: quorlite.Database, batch: int) -> None:
    random = Random(batch)
    events = [
        (
            random.choice(("boots", "tents")),
            random.choice(("view", "view", "view", "click")),
            random.choice(("DE", "JP", "US")),
            random.randrange(100),
            batch * 30 + random.randrange(30),
        )
        for _ in range(BATCH_EVENTS)
    ]
    rows = ", ".join(["(?, ?, ?, ?, ?)"] * len(events))
    db.sql(f"INSERT INTO ad_events VALUES {rows}", [value for event in events for value in event])


def main() -> None:
    with quorlite.connect() as db, ThreadPoolExecutor(WRITERS) as threads:
        db.sql("CREATE TABLE ad_events (campaign TEXT, kind TEXT, country TEXT, user INT, seconds)")
        db.sql(f"CREATE MATERIALIZED VIEW campaign_counts AS {PER_MINUTE}")
        list(threads.map(lambda batch: ingest(db, batch), range(BATCHES)))

        with db.transaction(read_only=True) as snapshot:
            kept = snapshot.sql("SELECT * FROM campaign_counts").rows
            same = sorted(kept) == sorted(snapshot.sql(PER_MINUTE).rows)
        print(f"{BATCHES * BATCH_EVENTS} events in {len(kept)} groups; same as the query: {same}")
        for minute, events, users in db.sql(
            "SELECT minute, events, users FROM campaign_counts "
            "WHERE campaign = 'boots' AND kind = 'click' AND country = 'JP' ORDER BY minute"
        ).rows:
            print(f"minute {minute}: {events} clicks on boots in JP, by {users} users")

        db.sql("DROP MATERIALIZED VIEW campaign_counts")
        db.sql("DROP TABLE ad_events")


if __name__ == "__main__":
    main()
