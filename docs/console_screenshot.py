"""Makes console.png: `uv run python docs/console_screenshot.py`, with chromium on PATH."""

import math
import random
import shutil
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from playwright.sync_api import sync_playwright

import quorlite

# As long as the first window of the charts.
SECONDS = 30
ACCOUNTS = 500


@quorlite.transactional
def transfer(txn: quorlite.Transaction, source: str, target: str) -> None:
    txn.add(source, -1)
    txn.add(target, 1)


def keep_busy(url: str, until: float) -> None:
    with quorlite.connect(url, discover=False) as db:
        while (now := time.monotonic()) < until:
            key, other = (f"account/{n}" for n in random.sample(range(ACCOUNTS), 2))
            for _ in range(6):
                db.get(key)
            db.put(key, 100)
            db.put(other, 100)
            transfer(db, key, other)
            db.sql("SELECT value FROM kv WHERE key = ?", [key])
            time.sleep(0.05 + 0.03 * math.sin(now / 2.5))


def main() -> None:
    with quorlite.local_cluster(nodes=5) as cluster, sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        page = browser.new_page(viewport={"width": 1100, "height": 760})
        until = time.monotonic() + SECONDS + 10
        with ThreadPoolExecutor() as pool:
            clients = [pool.submit(keep_busy, url, until) for url in cluster.urls.values()]
            page.goto(cluster.urls["n1"])
            page.wait_for_timeout(1000 * SECONDS)
            page.screenshot(path=Path(__file__).with_name("console.png"))
        for client in clients:
            client.result()


if __name__ == "__main__":
    main()
