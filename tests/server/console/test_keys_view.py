"""The console's keys, in headless Chromium on real nodes."""

import json
from pathlib import Path

import pytest
from playwright.sync_api import expect

pytestmark = pytest.mark.long

MARKUP = "<img src=x onerror=console.log(1)>"
# Parsing it would round the numbers, reorder the fields and drop one.
EXACT = '{"b":[12345678901234567890123,0.10],"2":{},"1":"a,\\"]\\\\","b":[]}'


@pytest.fixture
def browse(page, cluster, db, name):
    """It writes keys under the test's own prefix, and lists them."""

    def listed(values):
        db.atomic([{"op": "put", "key": name + k, "value": v} for k, v in values.items()])
        page.goto(cluster.urls["n2"] + "/#keys")
        page.get_by_label("Prefix").fill(name)
        page.keyboard.press("Enter")
        expect(page.locator("#key-list td").first).to_contain_text(name)
        expect(page.locator("#key-list tbody tr").filter(has_not_text=name)).to_have_count(0)
        return page.locator("#key-list tbody tr")

    return listed


def said(page, text):
    expect(page.locator("#entry-done")).to_have_text(text)


def test_browsing_and_editing_keys(page, db, name, browse, press):
    key = f"{name}/..//+%2F?#{MARKUP}"
    db.sql("INSERT INTO kv VALUES (?, ?)", [key, EXACT])
    browse({f"/{n:02}": n for n in range(60)})
    expect(page.locator("#key-list td").first).to_have_text(key)
    press("Show more")
    expect(page.locator("#keys-count")).to_have_text("61 keys")

    press(key)
    expect(page.locator("#entry-facts")).to_contain_text(f"{db.locate(key)['shard']}, on n")
    before = db.get_item(key)
    press("Save")
    said(page, "Saved.")
    after = db.get_item(key)
    assert (after.json, after.version > before.version) == (EXACT, True)

    page.get_by_label("Value").fill('1},{"op":"delete_range"')
    press("Save")
    expect(page.locator("#entry-error")).to_contain_text("must be JSON")
    press("Discard edits")
    db.put(key, "another's")
    press("Delete")
    expect(page.locator("#entry-error")).to_contain_text("has changed")
    expect(page.get_by_label("Value")).to_have_value('"another\'s"')
    press("Delete")
    said(page, "Deleted.")
    assert db.get_item(key) is None

    page.get_by_label("Key", exact=True).fill(f"{name}/00new")
    page.get_by_label("Value").fill("[1, 2]")
    press("Save")
    said(page, "Saved.")
    assert db.get(f"{name}/00new") == [1, 2]
    expect(page.locator("#key-list .picked")).to_have_text(f"{name}/00new[1,2]")


def test_save_keeps_the_deadline_and_asks_before_overwriting(page, db, name, browse, press):
    key, value = f"{name}/a", page.get_by_label("Value")
    db.put(key, 1, ttl=1800)
    expect(browse({"/b": 2}).first).to_contain_text("30 min left")
    press(key)
    expect(page.locator("#entry-facts")).to_contain_text("30 min left")
    value.fill('"mine"')
    db.put(key, MARKUP, keep_ttl=True)
    press("Save")
    expect(page.locator("#conflict pre")).to_have_text(json.dumps(MARKUP))
    assert (db.get(key), value.input_value()) == (MARKUP, '"mine"')
    press("Overwrite it")
    said(page, "Saved.")
    saved = db.get_item(key)
    assert (saved.value, 1700 < saved.ttl < 1800) == ("mine", True)


def test_a_key_that_came_or_went_meanwhile_is_not_written_unasked(page, db, name, browse, press):
    key, value = f"{name}/a", page.get_by_label("Value")
    browse({"/a": 1})
    press("New key")
    page.get_by_label("Key", exact=True).fill(key)
    value.fill("2")
    press("Save")
    expect(page.locator("#conflict")).to_contain_text("exists already")
    assert db.get(key) == 1
    db.delete(key)
    press("Overwrite it")
    expect(page.locator("#conflict")).to_contain_text("has been deleted")
    assert db.get_item(key) is None
    press("Create it again, with no deadline")
    said(page, "Saved.")
    assert db.get(key) == 2


def test_edits_are_kept_and_a_key_is_read_afresh(page, db, name, browse, press):
    rows, value = browse({"/a": 1, "/b": 2}), page.get_by_label("Value")
    rows.first.click()
    value.fill("[10")
    db.put(f"{name}/b", 20)
    rows.last.click()
    expect(value).to_have_value("20")
    expect(rows).to_have_text([f"{name}/aedited1", f"{name}/b20"])

    page.get_by_role("link", name="Cluster").click()
    db.put(f"{name}/b", 200)
    page.get_by_role("link", name="Keys").click()
    expect(value).to_have_value("200")
    press("New key")
    page.locator("#drafts button").click()
    expect(value).to_have_value("[10")
    with page.expect_event("dialog") as asked:
        page.reload()
    assert asked.value.type == "beforeunload"


def test_a_slow_read_does_not_replace_the_key_opened_after_it(page, name, browse):
    rows, value, held = browse({"/a": 1, "/b": 2}), page.get_by_label("Value"), []
    page.route("**/v1/kv/?key=*a", lambda route: held.append(route))
    rows.first.click()
    expect(value).not_to_be_editable()
    rows.last.click()
    expect(value).to_have_value("2")
    held[0].fulfill(json={"key": f"{name}/a", "value": 7, "version": 1})
    expect(rows.first).to_contain_text("/a7")
    expect(value).to_have_value("2")


def test_the_list_keeps_its_place_and_shows_a_failed_page(page, name, browse, press):
    rows = browse({f"/{n:03}": n for n in range(120)})
    page.route("**/v1/kv?*", lambda route: route.abort(), times=1)
    press("Show more")
    expect(page.locator("#keys-error")).to_contain_text("does not answer")
    expect(page.locator("#keys-error")).to_be_in_viewport()
    press("Show more")
    expect(rows).to_have_count(100)
    expect(page.locator("#keys-error")).to_be_hidden()

    rows.nth(80).click()
    place = rows.nth(80).bounding_box()
    page.get_by_label("Value").fill("-1")
    press("Save")
    said(page, "Saved.")
    expect(rows.nth(80)).to_have_text(f"{name}/080-1")
    assert rows.nth(80).bounding_box() == place
    press("Delete")
    expect(rows).to_have_count(99)
    assert rows.nth(80).bounding_box() == place

    page.get_by_role("link", name="Cluster").click()
    page.get_by_role("link", name="Keys").click()
    expect(rows.nth(80)).to_be_in_viewport()
    press("Show more")
    expect(page.locator("#keys-count")).to_have_text("119 keys")


def test_keys_that_differ_little_look_different(page, db, name, browse, press):
    # Each of the long ones has as many bytes as a key may.
    long = [f"/{'é' * 1000}{n:02}{'😀' * 520}" for n in range(55)]
    rows = browse(dict.fromkeys(["/a", "/a ", "/a\n", "/a\r", *long], 0))
    press("Show more")
    expect(rows).to_have_count(59)
    labels = rows.locator("button").all_text_contents()
    assert labels[:3] == [f"{name}/a", json.dumps(f"{name}/a\n"), json.dumps(f"{name}/a\r")]
    assert all(f"é{n:02}😀" in label and len(label) < 80 for n, label in enumerate(labels[4:]))
    clips = "cells => cells.some(cell => cell.scrollWidth > cell.clientWidth)"
    assert not rows.locator("td:first-child").evaluate_all(clips)
    for place, key in ((2, "/a\r"), (58, long[-1])):
        rows.nth(place).click()
        page.get_by_label("Value").fill("1")
        press("Save")
        said(page, "Saved.")
        assert db.get(name + key) == 1


@pytest.mark.parametrize("large", [list(range(300_000)), '"' * 1_000_000], ids=["list", "text"])
def test_a_large_value_is_shown_in_part_and_written_whole(page, db, name, browse, press, large):
    key, value = f"{name}/a", page.get_by_label("Value")
    browse({"/a": large}).click()
    expect(page.locator("#large-value")).to_contain_text("a value of 2 MB")
    expect(value).not_to_be_editable()
    assert len(value.input_value() + page.locator("body").text_content()) < 50_000
    press("Save")
    said(page, "Saved.")
    assert db.get(key) == large

    with page.expect_download() as download:
        press("Download")
    text = Path(download.value.path()).read_text()
    assert json.loads(text) == large
    for encoding in ("utf-16", "utf-8-sig"):
        file = {"name": "v.json", "mimeType": "text/plain", "buffer": f"[{text}]".encode(encoding)}
        page.locator("#value-file").set_input_files(file)
        expect(page.locator("#entry-error")).to_have_text(
            "v.json is not in UTF-8." if encoding == "utf-16" else ""
        )
    press("Save")
    said(page, "Saved.")
    assert db.get(key) == [large]

    press("type another value")
    page.context.grant_permissions(["clipboard-write"])
    page.evaluate("text => navigator.clipboard.writeText(text)", text)
    value.press("Control+v")
    expect(page.locator("#large-value")).to_be_visible()
    press("Save")
    said(page, "Saved.")
    assert db.get(key) == large
    db.delete(key)
