"""`DATABASES` says where the cluster is, and a project goes on when a node does not."""

import traceback

import dj_database_url
import environ
import pytest
from django.core.exceptions import ImproperlyConfigured
from django.db import OperationalError, close_old_connections, connection, transaction
from django.db.utils import ConnectionHandler
from protected import TOKEN

import quorlite
from quorlite.django import transactional
from quorlite.django.settings import connect_arguments


def wrapper(**entry):
    return ConnectionHandler({"default": {"ENGINE": "quorlite.django", **entry}})["default"]


def arguments(**entry):
    return connect_arguments(wrapper(**entry).settings_dict)


@pytest.mark.parametrize(
    ("entry", "urls"),
    [
        ({"NAME": "db.sqlite3"}, "http://elsewhere:1"),
        ({"PORT": 7402}, "http://127.0.0.1:7402"),
        ({"HOST": "a"}, "http://a:7401"),
        (
            {"HOST": "a, b:2,::1,[::2]:4", "PORT": "9"},
            "http://a:9 http://b:2 http://[::1]:9 http://[::2]:4",
        ),
        ({"HOST": "https://a/"}, "https://a:7401"),
        ({"HOST": "a", "OPTIONS": {"tls": "True"}}, "https://a:7401"),
        ({"HOST": "a", "OPTIONS": {"ca_file": "ca.pem"}}, "https://a:7401"),
    ],
)
def test_host_and_port_give_the_urls(project, monkeypatch, entry, urls):
    monkeypatch.setenv("QUORLITE_URL", "http://elsewhere:1")
    assert arguments(**entry)["url"] == urls.split()


@pytest.mark.parametrize(
    "entry",
    [
        {"HOST": f"quorlite://:{TOKEN}@a:7401"},
        {"HOST": "a", "PORT": TOKEN},
        {"HOST": "http://a", "OPTIONS": {"tls": True}},
        {"USER": TOKEN},
        {"OPTIONS": {"token": TOKEN}},
        {"OPTIONS": {"tls": TOKEN}},
        {"OPTIONS": {"timeout": -1}},
        {"OPTIONS": {"transaction_mode": "soon"}},
    ],
)
def test_wrong_settings_are_refused_without_showing_a_token(project, entry):
    with pytest.raises(ImproperlyConfigured) as raised:
        wrapper(**entry).get_connection_params()
    assert TOKEN not in "".join(traceback.format_exception(raised.value))


def test_two_names_for_one_cluster_are_refused(reconnect, cluster):
    reconnect(NAME="db.sqlite3")
    assert arguments(HOST=cluster.url, NAME="db.sqlite3")["url"] == [cluster.url]
    with pytest.raises(ImproperlyConfigured, match="a cluster is one database"):
        arguments(HOST=cluster.url, NAME="logs.sqlite3")


def test_a_url_maps_to_the_settings(project, monkeypatch):
    url = f"quorlite://:{TOKEN}@db1:7402?tls=true&timeout=2.5&discover=false"
    dj_database_url.register("quorlite", "quorlite.django")
    monkeypatch.setitem(environ.Env.DB_SCHEMES, "quorlite", "quorlite.django")
    for entry in (dj_database_url.parse(url), environ.Env.db_url_config(url)):
        assert entry["ENGINE"] == "quorlite.django"
        assert arguments(**entry) == {
            "url": ["https://db1:7402"],
            "token": TOKEN,
            "ca_file": None,
            "timeout": 2.5,
            "discover": False,
        }


def test_sqlites_options_keep_their_meaning(shop, reconnect, other):
    commands = "PRAGMA journal_mode=WAL; PRAGMA recursive_triggers=ON;"
    options = {"timeout": 0.05, "transaction_mode": "immediate", "init_command": commands}
    reconnect(NAME="db.sqlite3", OPTIONS={**options, "check_same_thread": False})
    with transaction.atomic(), connection.cursor() as cursor:
        assert cursor.execute("PRAGMA recursive_triggers").fetchone() == (1,)
        shop.Account.objects.get(pk=1)
        with pytest.raises(other.OperationalError, match="locked"):
            other.execute("SELECT * FROM shop_account WHERE id = 1 FOR UPDATE NOWAIT")
    other.execute("BEGIN IMMEDIATE")
    other.execute("UPDATE shop_account SET balance = 0")
    with pytest.raises(OperationalError, match="locked") as raised:
        shop.Account.objects.update(balance=1)
    assert isinstance(raised.value.__cause__.__cause__, quorlite.LockNotAvailable)


def test_a_health_check_replaces_only_a_connection_that_is_broken(shop, reconnect):
    reconnect(CONN_MAX_AGE=None, CONN_HEALTH_CHECKS=True)

    def after_a_request():
        close_old_connections()
        assert shop.Account.objects.count() == 1
        return connection.connection

    first = after_a_request()
    assert after_a_request() is first
    first.close()
    assert after_a_request() is not first


@pytest.mark.long
def test_the_password_is_the_token_over_tls_and_in_dbshell(project, protected, run):
    entry = {"HOST": protected.url, "OPTIONS": {"ca_file": str(protected.ca_file)}}
    with pytest.raises(OperationalError, match="token"):
        wrapper(**entry).ensure_connection()
    allowed = wrapper(**entry, PASSWORD=TOKEN)
    assert allowed.cursor().execute("SELECT 1").fetchone() == (1,)
    allowed.close()
    assert TOKEN not in str(allowed.client.settings_to_cmd_args_env(allowed.settings_dict, [])[0])
    databases = {"default": {**entry, "PASSWORD": TOKEN}}
    assert "42" in run(databases, "manage.py", "dbshell", "--", "-c", "SELECT 6 * 7")


@pytest.mark.long
def test_work_goes_on_when_the_only_node_in_the_settings_dies(reconnect):
    with quorlite.local_cluster(nodes=3) as three:
        reconnect(HOST=three.urls["n1"])
        connection.cursor().execute("CREATE TABLE visits (id INTEGER PRIMARY KEY)")
        victims = ["n1"]

        @transactional
        def visit():
            connection.cursor().execute("INSERT INTO visits DEFAULT VALUES")
            if victims:
                three.kill(victims.pop())
                connection.cursor().execute("SELECT * FROM visits")

        for _ in range(3):
            visit()
            connection.close()
        assert connection.cursor().execute("SELECT count(*) FROM visits").fetchone() == (3,)
        connection.close()
