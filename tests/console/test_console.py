"""The console in headless Chromium, on real nodes."""

import re
from concurrent.futures import ThreadPoolExecutor, wait
from urllib.request import Request, urlopen

import pytest
from playwright.sync_api import expect

import quorlite

MARKUP = "<img src=x onerror=console.log(1)>"
# Parsing it would round the numbers, reorder the fields and drop one.
EXACT = '{"b":[12345678901234567890123,0.10],"2":{},"1":"a,\\"]","b":[]}'


def run(page, statement, button="Run"):
    page.get_by_label("SQL").fill(statement)
    page.get_by_role("button", name=button, exact=True).click()


def test_browsing_and_editing_keys(page, cluster, db, name):
    key = f"{name}/../{MARKUP}"
    db.atomic([{"op": "put", "key": f"{name}/{n:02}", "value": n} for n in range(60)])
    db.sql("INSERT INTO kv VALUES (?, ?)", [key, EXACT])
    page.goto(cluster.urls["n2"] + "/#keys")
    page.get_by_label("Prefix").fill(name)
    page.keyboard.press("Enter")
    expect(page.locator("#key-list td").first).to_have_text(key)
    page.get_by_role("button", name="Show more").click()
    expect(page.locator("#keys-count")).to_have_text("61 keys")

    page.get_by_role("button", name=key).click()
    expect(page.locator("#entry-facts")).to_contain_text(f"{db.locate(key)['shard']}, on n")
    before = db.get_item(key)
    page.get_by_role("button", name="Save").click()
    expect(page.locator("#entry-done")).to_have_text("Saved.")
    after = db.get_item(key)
    assert (after.json, after.version > before.version) == (EXACT, True)

    page.get_by_label("Value").fill('1},{"op":"delete_range"')
    page.get_by_role("button", name="Save").click()
    expect(page.locator("#entry-error")).to_contain_text("must be JSON")
    db.put(key, "another's")
    page.get_by_role("button", name="Delete").click()
    expect(page.locator("#entry-error")).to_contain_text("has changed")
    page.get_by_text("another's").click()
    page.get_by_role("button", name="Delete").click()
    expect(page.locator("#entry-done")).to_have_text("Deleted.")
    assert db.get_item(key) is None

    page.get_by_label("Key", exact=True).fill(f"{name}/new")
    page.get_by_label("Value").fill("[1, 2]")
    page.get_by_role("button", name="Save").click()
    expect(page.locator("#entry-done")).to_have_text("Saved.")
    assert db.get(f"{name}/new") == [1, 2]


def test_sql_results_errors_and_stopping(page, cluster):
    page.goto(cluster.urls["n1"] + "/#sql")
    page.get_by_label("Parameters").fill("[9223372036854775807]")
    run(page, f"""SELECT ? AS "{MARKUP}", '{MARKUP}', NULL, x'00ff', 1.0, -9e999""")
    values = ["9223372036854775807", MARKUP, "NULL", "x'00ff'", "1.0", "-Infinity"]
    expect(page.locator("#result td")).to_have_text(values)
    expect(page.locator("#result th").first).to_have_text(MARKUP)
    expect(page.locator("#plan")).to_contain_text("SQLite runs the statement")

    page.get_by_label("Parameters").fill("")
    run(page, f'SELECT * FROM "{MARKUP}"')
    expect(page.locator("#sql-error")).to_contain_text(f"no such table: {MARKUP}")

    run(page, "WITH RECURSIVE n(i) AS (SELECT 1 UNION ALL SELECT i FROM n) SELECT max(i) FROM n")
    while b"RECURSIVE" not in urlopen(cluster.urls["n1"] + "/v1/activity").read():
        expect(page.locator("#stop")).to_be_visible()
    page.get_by_role("button", name="Stop").click()
    expect(page.locator("#sql-error")).to_contain_text("cancelled")


def test_a_plan_is_drawn_with_what_it_moved(page, cluster, db, name):
    numbers = "WITH RECURSIVE n(i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n LIMIT 300) "
    for table, node in ((f"{name}_a", "n2"), (f"{name}_b", "n3")):
        db.sql(f"CREATE TABLE {table} (id INTEGER PRIMARY KEY, note) WITH (nodes = '{node}')")
        db.sql(f"{numbers} INSERT INTO {table} SELECT i, 'note ' || i FROM n")
    query = f"SELECT * FROM {name}_a a JOIN {name}_b b USING (id) WHERE a.note <> '{MARKUP}'"
    with quorlite.connect(cluster.urls["n1"], discover=False) as first:
        lines = [line for [line] in first.sql(f"EXPLAIN ANALYZE {query}", strategy="semijoin").rows]
    moved = re.findall(r"; actual [\d,]+ rows?, ([\d.]+ k?B)", "\n".join(lines))
    assert len(moved) == 3

    page.goto(cluster.urls["n1"] + "/#sql")
    expect(page.locator("#tables")).to_contain_text(f"{name}_b")
    page.get_by_label("Join strategy").select_option("semijoin")
    run(page, query, "Analyze")
    expect(page.locator("#plan .moved")).to_have_text(moved)
    expect(page.locator("#plan .steps .steps .step").first).to_contain_text("semijoin: keep")
    expect(page.locator("#plan .steps").first).to_contain_text(MARKUP)
    expect(page.locator("#plan .choices td").first).to_have_text("semijoin chosen")
    expect(page.locator("#plan .choices")).to_contain_text("ship")
    for table in "ab":
        db.sql(f"DROP TABLE {name}_{table}")


def test_waits_deadlocks_and_cancelling(page, cluster, db, name):
    a, b = f"{name}/{MARKUP}", f"{name}/b"
    page.goto(cluster.urls["n3"] + "/#activity")
    with ThreadPoolExecutor() as pool:
        older, younger = db.transaction(), db.transaction()
        older.put(a, 1)
        younger.put(b, 1)
        crossed = [pool.submit(older.put, b, 2), pool.submit(younger.put, a, 2)]
        wait(crossed)
        assert isinstance(crossed[1].exception(), quorlite.Deadlock)
        expect(page.locator("#deadlocks")).to_contain_text(f"wanted the key '{a}' from")

        waiter = pool.submit(db.add, a, 5)
        expect(page.locator("#waits")).to_contain_text(f"the key '{a}'")
        holder = page.locator("#transactions tr", has_text=f"put '{b}'")
        expect(page.locator("#wait-graph .holder .code")).to_have_text(
            holder.locator("td").first.text_content()
        )
        holder.get_by_role("button", name="Cancel").click()
        assert waiter.result() == 5
    expect(holder).to_have_count(0)
    with pytest.raises(quorlite.Cancelled):
        older.commit()


def test_a_cluster_with_a_token_its_traffic_and_a_lost_node(page, monkeypatch):
    token = "a-token-that-is-long-enough"
    monkeypatch.setenv("QUORLITE_TOKEN", token)
    with quorlite.local_cluster(3) as cluster:
        policy = page.goto(cluster.urls["n1"]).headers["content-security-policy"]
        assert policy.startswith("default-src 'none'")
        assert "unsafe" not in policy
        for typed in ("wrong", token):
            page.get_by_label("Token").fill(typed)
            page.get_by_role("button", name="Continue").click()
            if typed != token:
                expect(page.locator("#token-error")).to_contain_text("refused")
        expect(page.locator("#nodes rect.whole")).to_have_count(3 * 64)
        expect(page.locator("#figures b").last).to_have_text("1")

        # Requests that another node serves.
        rates = page.locator("#nodes tbody td:nth-child(4)")
        write = Request(cluster.urls["n2"] + "/v1/kv/k", b"1", method="PUT")
        write.add_header("Authorization", f"Bearer {token}")
        while rates.nth(1).text_content() in ("0", "\N{EN DASH}"):
            urlopen(write).close()
        expect(rates.first).to_have_text("0")
        expect(page.locator("#figures b").nth(1)).to_contain_text("s")
        expect(page.locator("#latency polyline")).not_to_have_count(0)

        cluster.kill("n3")
        expect(page.locator("#nodes rect.lost")).to_have_count(64)
        expect(page.locator("#health")).to_contain_text("n3")
        cluster.kill("n1")
        expect(page.locator("#offline")).to_contain_text("does not answer")
