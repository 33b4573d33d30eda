"""The console's cluster and transactions, in headless Chromium on real nodes."""

from concurrent.futures import ThreadPoolExecutor, wait
from urllib.request import Request, urlopen

import pytest
from playwright.sync_api import expect

import quorlite
from quorlite.cli.transfer.backup_calls import BackupCalls

pytestmark = pytest.mark.long

MARKUP = "<img src=x onerror=console.log(1)>"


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
        expect(holder).to_contain_text("blocks 1 other")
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

        page.locator("#health b").select_text()
        cluster.kill("n3")
        expect(page.locator("#nodes rect.lost")).to_have_count(64)
        expect(page.locator("#health")).to_contain_text("n3 is down")
        expect(page.locator("#health")).not_to_contain_text("cluster remove")
        cluster.kill("n1")
        expect(page.locator("#offline")).to_contain_text("does not answer")
        expect(page.locator("#serving .dot")).to_have_class("dot bad")
        expect(page.locator("#nodes .dot.good")).to_have_count(1)
        expect(page.locator("#health")).to_be_hidden()
        link = page.locator("#offline a").first.evaluate("link => link.href")
        with page.context.browser.new_page() as other:
            other.goto(link)
            assert other.url == cluster.urls["n2"] + "/"
            expect(other.get_by_label("Token")).to_be_visible()


def test_selected_text_stays_selected_while_its_panel_changes(page, cluster, db, name):
    rows = page.locator("#transactions tr", has_text=name)
    page.goto(cluster.urls["n1"] + "/#activity")
    with db.transaction() as older, db.transaction() as younger:
        older.put(f"{name}/older", 1)
        younger.put(f"{name}/younger", 1)
        expect(rows).to_have_count(2)
        shown_id = rows.last.locator("td").first
        shown_id.select_text()
        older.rollback()
        younger.put(f"{name}/later", 1)
        expect(rows).to_have_count(1)
        expect(rows).to_contain_text("later")
        assert page.evaluate("getSelection().toString()").strip() == shown_id.text_content()


@pytest.mark.parametrize("width", [320, 600, 900])
def test_no_view_is_wider_than_its_window(page, cluster, db, name, press, width):
    long = name + "x" * 300

    def check():
        assert page.evaluate("document.documentElement.scrollWidth") <= width

    db.sql(f"CREATE TABLE {long} ({long} TEXT UNIQUE)")
    db.put(long, long)
    page.set_viewport_size({"width": width, "height": 700})
    page.goto(cluster.urls["n1"])
    expect(page.locator("#nodes tbody tr")).to_have_count(3)
    check()
    page.get_by_role("link", name="Keys").click()
    page.get_by_label("Prefix").fill(name)
    page.keyboard.press("Enter")
    page.locator("#key-list tr", has_text=name).click()
    page.get_by_label("Value").fill("1")
    db.put(long, long)
    press("Save")
    expect(page.locator("#conflict")).to_be_visible()
    check()
    page.get_by_role("link", name="SQL").click()
    press(long)
    for statement, panel in ((f"SELECT * FROM {long} a, {long} b", "#plan"), (long, "#sql-error")):
        page.locator("#statement").fill(statement)
        press("Run")
        expect(page.locator(panel)).to_be_visible()
        check()
    page.get_by_role("link", name="Transactions").click()
    with ThreadPoolExecutor() as pool, db.transaction() as holder:
        holder.put(long, 1)
        waiter = pool.submit(db.add, long, 1)
        expect(page.locator("#waits")).to_contain_text(name)
        check()
    assert waiter.result() == 2
    db.sql(f"DROP TABLE {long}")


def test_foreign_keys_that_are_off_are_a_notice_and_no_fault(page):
    with quorlite.local_cluster(nodes=1) as cluster, quorlite.connect(cluster.url) as db:
        BackupCalls(db).set_foreign_keys(False)
        page.goto(cluster.url)
        expect(page.locator("#health code")).to_have_text("quorlite cluster set foreign_keys on")
        expect(page.locator("#health")).to_have_class("notice good")
