"""The example application, on SQLite and on a cluster that loses a node meanwhile."""

import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from importlib import import_module
from itertools import count
from pathlib import Path

import pytest
from sqlalchemy import text

import quorlite

ADMIN = ("admin", "open sesame")
CUSTOMERS, WORKERS, SEATS = 4, 2, 160


@pytest.fixture
def start(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[1] / "examples" / "box_office")
    monkeypatch.setenv("SECRET_KEY", "for the test")
    monkeypatch.setenv("ADMIN_PASSWORD", ADMIN[1])
    apps = []

    def started(url):
        monkeypatch.setenv("DATABASE_URL", url)
        apps.append(import_module("app").create_app())
        apps[-1].testing = True
        return apps[-1]

    yield started
    for app in apps:
        app.config["DATABASE"].kw["bind"].dispose()
    for name in ("app", "office", "models"):
        del sys.modules[name]


def sell_out(app, after_booking):
    """Have customers race for every seat while workers run, and then check the books."""
    database, office = app.config["DATABASE"], import_module("office")
    admin, bookings, sold_out = app.test_client(), count(1), threading.Event()
    assert admin.get("/admin").status_code == 401
    admin.post("/admin", data={"title": "<b>Faust", "seats": SEATS}, auth=ADMIN)

    def customer(number):
        browser, booked = app.test_client(), []
        form = {"email": f"{number}@example.com", "password": "secret"}
        assert [browser.post("/sign-up", data=form).status_code for _ in range(2)] == [303, 409]
        for seats in (number + 1, 1):
            order = {"show": 1, "seats": seats}
            while (status := browser.post("/book", data=order).status_code) == 303:
                booked.append((form["email"], seats))
                after_booking(next(bookings))
            assert status == 409
        assert browser.get("/").text.count("for &lt;b&gt;Faust") == len(booked)
        return booked

    def worker():
        while not sold_out.is_set():
            office.do_next_job(database) or sold_out.wait(0.01)
        while office.do_next_job(database):
            pass

    with ThreadPoolExecutor(CUSTOMERS + WORKERS) as threads:
        workers = [threads.submit(worker) for _ in range(WORKERS)]
        try:
            confirmed = [
                each for booked in threads.map(customer, range(CUSTOMERS)) for each in booked
            ]
        finally:
            sold_out.set()
    for finished in workers:
        finished.result()

    tickets = "SELECT count(*) FROM tickets WHERE booking_id = b.id"
    query = (
        f"SELECT email, seats, ({tickets}) FROM bookings b JOIN customers c ON c.id = customer_id"
    )
    with database() as db:
        stored = [tuple(row) for row in db.execute(text(query))]
    assert sorted(stored) == sorted((email, seats, seats) for email, seats in confirmed)
    page = admin.get("/admin", auth=ADMIN).text
    assert f"{CUSTOMERS} customers, {SEATS} tickets issued, 0 bookings waiting" in page
    assert f"<td>{SEATS}</td><td>{SEATS}</td><td>0</td>" in page


@pytest.mark.long
def test_it_runs_on_sqlite(start, tmp_path):
    sell_out(start(f"sqlite:///{tmp_path}/box_office.db"), lambda _: None)


@pytest.mark.long
def test_nothing_is_lost_or_doubled_while_a_node_is_killed(start):
    with quorlite.local_cluster(3) as cluster:

        def kill_a_node(bookings):
            # The other customers and the workers are in the middle of transactions through it.
            if bookings == 15:
                cluster.kill("n1")

        sell_out(start(cluster.urls["n1"].replace("http", "quorlite")), kill_a_node)
        with quorlite.connect(cluster.url) as db:
            assert [node["up"] for node in db.status()["nodes"]] == [False, True, True]
