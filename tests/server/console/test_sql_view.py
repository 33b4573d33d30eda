"""The console's SQL, in headless Chromium on real nodes."""

from urllib.request import urlopen

import pytest
from playwright.sync_api import expect

pytestmark = pytest.mark.long

MARKUP = "<img src=x onerror=console.log(1)>"
NUMBERS = "WITH RECURSIVE n(i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n LIMIT 300) "


@pytest.fixture
def run(page, press):
    def typed_and_pressed(statement, button="Run"):
        page.get_by_label("SQL").fill(statement)
        press(button)

    return typed_and_pressed


@pytest.fixture
def table(db, name):
    db.sql(f"CREATE TABLE {name} (id INTEGER PRIMARY KEY, note TEXT NOT NULL DEFAULT 'x')")
    yield name
    db.sql(f"DROP TABLE {name}")


def test_the_page_is_one_connection(page, cluster, run, table):
    page.goto(cluster.urls["n1"] + "/#sql")
    run("PRAGMA busy_timeout = 1234")
    expect(page.locator("#result td")).to_have_text(["1234"])
    run(f"INSERT INTO {table} (id) VALUES (9007199254740993) RETURNING note")
    expect(page.locator("#result td")).to_have_text(["x"])
    run("SELECT last_insert_rowid(), total_changes(), * FROM pragma_busy_timeout")
    expect(page.locator("#result td")).to_have_text(["9007199254740993", "1", "1234"])


def test_sql_results_errors_and_stopping(page, cluster, run):
    page.goto(cluster.urls["n1"] + "/#sql")
    page.get_by_label("Parameters").fill("[9223372036854775807]")
    run(f"""SELECT ? AS "{MARKUP}", '{MARKUP}', NULL, x'00ff', 1.0, -9e999""")
    values = ["9223372036854775807", MARKUP, "NULL", "x'00ff'", "1.0", "-Infinity"]
    expect(page.locator("#result td")).to_have_text(values)
    expect(page.locator("#result th").first).to_have_text(MARKUP)
    expect(page.locator("#plan")).to_contain_text("SQLite runs the statement")

    page.get_by_label("Parameters").fill("")
    run(f'SELECT * FROM "{MARKUP}"')
    expect(page.locator("#sql-error")).to_contain_text(f"no such table: {MARKUP}")

    run("WITH RECURSIVE n(i) AS (SELECT 1 UNION ALL SELECT i FROM n) SELECT max(i) FROM n")
    while b"RECURSIVE" not in urlopen(cluster.urls["n1"] + "/v1/activity").read():
        expect(page.locator("#stop")).to_be_visible()
    page.get_by_role("button", name="Stop").click()
    expect(page.locator("#sql-error")).to_contain_text("cancelled")


def test_a_plan_is_drawn_with_what_it_moved(page, cluster, db, name, run):
    for table, node in ((f"{name}_a", "n2"), (f"{name}_b", "n3")):
        db.sql(f"CREATE TABLE {table} (id INTEGER PRIMARY KEY, note) WITH (nodes = '{node}')")
        db.sql(f"{NUMBERS} INSERT INTO {table} SELECT i, 'note ' || i FROM n")
    query = f"SELECT * FROM {name}_a a JOIN {name}_b b USING (id) WHERE a.note <> '{MARKUP}'"
    page.goto(cluster.urls["n1"] + "/#sql")
    expect(page.locator("#tables")).to_contain_text(f"{name}_b")
    page.get_by_label("Join strategy").select_option("semijoin")
    with page.expect_response("**/v1/sql") as answer:
        run(query, "Analyze")
    expect(page.locator("#plan .moved")).to_have_count(3)
    drawn = [text.split() for text in page.locator("#plan .moved").all_text_contents()]
    moved = sorted(float(number) * {"B": 1, "kB": 1000}[unit] for number, unit in drawn)
    steps = answer.value.json()["plan"]["steps"]
    assert moved == pytest.approx(sorted(step["actual"]["bytes_moved"] for step in steps), abs=51)
    expect(page.locator("#plan .steps .steps .step").first).to_contain_text("semijoin: keep")
    expect(page.locator("#plan .steps").first).to_contain_text(MARKUP)
    expect(page.locator("#plan .choices td").first).to_have_text("semijoin chosen")
    expect(page.locator("#plan .choices")).to_contain_text("ship")
    expect(page.locator("#plan .choices")).to_contain_text(
        "ship was rejected because the request forces semijoin."
    )
    for table in "ab":
        db.sql(f"DROP TABLE {name}_{table}")


def test_plans_on_one_node_by_key_and_in_rounds(page, cluster, db, table, run):
    db.sql(f"{NUMBERS} INSERT INTO {table} SELECT i, printf('%200d', i) FROM n")
    page.goto(cluster.urls["n1"] + "/#sql")
    join = f"SELECT b.note FROM {table} a JOIN {table} b USING (id) WHERE a.id < 3"
    run(join, "Explain")
    expect(page.locator("#plan .steps").first).to_contain_text("by primary key (id < ?)")
    expect(page.locator("#plan h2")).to_contain_text("Plan: index")

    run(f"{join.replace('a.id', '+a.id')} UNION ALL SELECT 1", "Explain")
    expect(page.locator("#plan .steps").first).to_contain_text("semijoin: keep")
    expect(page.locator("#plan h2")).to_contain_text("Plan: local + semijoin")

    run(f"EXPLAIN SELECT * FROM {table} WHERE id = 1")
    expect(page.locator("#plan li")).to_have_text(f"get {table} by primary key: 1 key in 1 shard")

    walk = f"SELECT 1 UNION SELECT id + 1 FROM {table} JOIN r ON id = n WHERE n < 15"
    page.get_by_label("Join strategy").select_option("semijoin")
    run(f"WITH RECURSIVE r(n) AS ({walk}) SELECT * FROM r", "Analyze")
    expect(page.locator("#plan li").last).to_contain_text("rounds 11 to 15")


def test_a_double_click_or_a_held_key_writes_once(page, cluster, db, table):
    sent = []
    page.on("request", lambda request: "INSERT" in (request.post_data or "") and sent.append(1))
    page.goto(cluster.urls["n1"] + "/#sql")
    page.get_by_label("SQL").fill(f"INSERT INTO {table} DEFAULT VALUES")
    button = page.get_by_role("button", name="Run", exact=True)

    def finished():
        expect(page.locator("#result")).to_contain_text("1 row changed")
        expect(button).to_be_enabled()

    button.dblclick()
    finished()
    # The second half of a slow double click comes after the answer.
    page.mouse.down(click_count=2)
    page.mouse.up(click_count=2)
    finished()
    assert len(sent) == 1

    page.get_by_label("SQL").focus()
    page.keyboard.down("Control")
    for _ in range(2):
        page.keyboard.down("Enter")
        finished()
    assert (len(sent), db.sql(f"SELECT count(*) FROM {table}").rows[0][0]) == (2, 2)


def test_a_write_that_the_browser_sends_again_counts_once(page, cluster, db, table, run):
    def twice(route):
        route.fetch()
        route.continue_()

    page.goto(cluster.urls["n1"] + "/#sql")
    page.route("**/v1/sql", twice)
    run(f"INSERT INTO {table} DEFAULT VALUES")
    expect(page.locator("#result")).to_contain_text("1 row changed")
    assert db.sql(f"SELECT count(*) FROM {table}").rows[0][0] == 1
    page.unroute_all(behavior="wait")


def test_an_error_is_placed_in_the_text_as_typed(page, cluster, run):
    page.goto(cluster.urls["n1"] + "/#sql")
    for statement, place in (
        ("SELECT nope", "line 1, column 8"),
        ("-- why\nSELECT '😀',\n  '😀', nope", "line 3, column 8"),
        ("/* é */ explain analyze SELECT 1 FROM nope", "line 1, column 39"),
        ("SELECT 1 2", "line 1, column 10"),
    ):
        for button in ("Run", "Explain", "Analyze"):
            run(statement, button)
            expect(page.locator("#sql-error")).to_contain_text(f"({place})")
            expect(page.locator("#sql-error mark")).to_have_text(statement.split()[-1])
            rest = page.get_by_label("SQL").evaluate("e => e.value.slice(e.selectionStart)")
            assert rest == statement.split()[-1]


def test_browsing_tables_leaves_the_editor_alone(page, cluster, db, name, press):
    table = f'{name} "{MARKUP}'
    quoted = '"' + table.replace('"', '""') + '"'
    db.sql(
        f"CREATE TABLE {quoted} (id INTEGER PRIMARY KEY, a TEXT UNIQUE, b REAL NOT NULL DEFAULT 2)"
    )
    db.sql(f"CREATE INDEX {name}_by ON {quoted} (b DESC, a) WHERE b > 0")
    db.sql(f"INSERT INTO {quoted} (id, a) VALUES (1, 'one')")
    page.goto(cluster.urls["n1"] + "/#sql")
    page.get_by_label("SQL").fill("SELECT 'half typed")
    page.get_by_label("Parameters").fill("[1]")
    page.get_by_label("Filter tables").fill(name)
    press(table)
    columns = ["idINTEGERprimary key", "aTEXT", "bREALnot null, default 2"]
    expect(page.locator("#tables .columns li")).to_have_text(columns)
    indexes = ["aunique", f"{name}_byindexon b DESC, a, partial"]
    expect(page.locator("#tables .indexes li")).to_have_text(indexes)
    press(f"Rows of {table}")
    expect(page.locator("#result td")).to_have_text(["1", "one", "2.0"])
    press("Definition")
    expect(page.locator("#whole-cell")).to_contain_text("WHERE b > 0;")
    expect(page.get_by_label("SQL")).to_have_value("SELECT 'half typed")
    expect(page.get_by_label("Parameters")).to_have_value("[1]")
    db.sql(f"DROP TABLE {quoted}")


def test_the_history_outlasts_a_reload_and_loses_nothing_typed(page, cluster, run, press):
    entries, editor = page.locator("#history button"), page.get_by_label("SQL")
    page.goto(cluster.urls["n1"] + "/#sql")
    page.get_by_label("Parameters").fill("[7]")
    for statement in ("SELECT ?", f"SELECT {MARKUP}", "SELECT ?"):
        run(statement)
        expect(entries.first.locator(".code")).to_have_text(statement)
    page.get_by_label("Parameters").fill("")
    editor.fill("SELECT 'half typed")
    page.reload()
    expect(editor).to_have_value("SELECT 'half typed")
    expect(entries).to_contain_text(["1 row", "has 0 parameters"])

    entries.first.dblclick()
    expect(editor).to_have_value("SELECT ?")
    expect(page.get_by_label("Parameters")).to_have_value("[7]")
    expect(entries.first).to_contain_text("not run")
    entries.first.click()
    expect(editor).to_have_value("SELECT 'half typed")
    press("Clear")
    page.reload()
    expect(page.locator("#history .nothing")).to_be_visible()


def test_large_results_are_drawn_in_part(page, cluster, run, press):
    page.goto(cluster.urls["n1"] + "/#sql")
    run(
        f"{NUMBERS} SELECT i, printf('%.*c', iif(i = 1, 2000000, 3000), 'x'), zeroblob(3000) FROM n"
    )
    expect(page.locator("#result tbody tr")).to_have_count(200)
    assert len(page.locator("#result").text_content()) < 100_000
    press("Show more")
    expect(page.locator("#result tbody tr")).to_have_count(300)
    for place, size in enumerate((2_000_000, 3000)):
        page.locator("#result td button").nth(place).click()
        with page.expect_download() as download:
            press("Download")
        assert download.value.path().stat().st_size == size
        press("Close")
