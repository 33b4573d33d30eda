"""What a scraper and a log collector get from a real node."""

import json
from urllib.request import urlopen

from prometheus_client.parser import text_string_to_metric_families

import quorlite
from probing import logs, needs_proc


def scrape(url):
    with urlopen(url + "/metrics") as answer:
        assert answer.headers["Content-Type"].startswith("text/plain; version=0.0.4")
        families = text_string_to_metric_families(answer.read().decode())
    return {(s.name, *s.labels.values()): s.value for family in families for s in family.samples}


@needs_proc
def test_errors_and_the_process_are_in_a_scrape(cluster):
    url, absent = cluster.urls["n2"], ("quorlite_errors_total", "not_found")
    before = scrape(url)
    with quorlite.connect(url, discover=False) as db:
        db.get("monitoring-absent")
    after = scrape(url)
    assert after[absent] == before[absent] + 1
    assert after["process_resident_memory_bytes",] > 0


def test_a_nodes_log_is_json_lines(cluster):
    records = [json.loads(line) for line in logs(cluster).splitlines()]
    assert {record["node"] for record in records} == set(cluster.urls)
