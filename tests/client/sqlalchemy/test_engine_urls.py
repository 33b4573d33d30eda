import traceback

import pytest
from orm_models import url_of
from protected import READ_TOKEN, TOKEN
from sqlalchemy import create_engine, inspect, make_url, text
from sqlalchemy.exc import ArgumentError, OperationalError
from sqlalchemy.ext.asyncio import create_async_engine

from quorlite import dbapi
from quorlite.sqlalchemy._urls import connect_arguments


@pytest.mark.parametrize(
    ("url", "arguments"),
    [
        ("", {}),
        ("a/", {"url": ["a:7401"]}),
        ("anyone:t0ken@[::1]:5", {"url": ["[::1]:5"], "token": "t0ken"}),
        ("a:1?host=b:2&host=c:3&tls=true", {"url": ["https://a:1", "https://b:2", "https://c:3"]}),
        ("?timeout=2.5&discover=no&ca_file=x", {"timeout": 2.5, "discover": False, "ca_file": "x"}),
    ],
)
def test_what_a_url_means(url, arguments):
    assert connect_arguments(make_url(f"quorlite://{url}")) == arguments


@pytest.mark.parametrize(
    ("rest", "message"),
    [
        ("secret@a:1", "as the password"),
        ("a:1/secret", "no path"),
        (":1", "no host"),
        ("a:1?token=secret", "no option 'token'"),
        ("a:1?timeout=secret", "number of seconds"),
        ("a:1?timeout=nan", "number of seconds"),
        ("a:1?tls=true&tls=false", "given once"),
        ("a:1?tls=secret", "true or false"),
        ("?tls=true", "needs a host"),
        ("a:1?host=secret", "host:7401"),
    ],
)
def test_a_wrong_url_is_refused_and_not_shown(rest, message):
    with pytest.raises(ArgumentError, match=message) as raised:
        create_engine(f"quorlite://{rest}")
    assert "secret" not in "".join(traceback.format_exception(raised.value))


def test_a_later_host_serves_when_the_first_does_not(cluster, proxy, make_engine):
    proxy.lose_request("/v1/status")
    engine = make_engine(url_of(proxy.url, "?host=" + cluster.url.removeprefix("http://")))
    assert inspect(engine).get_view_names() == []
    assert len(proxy.seen) == 1


def test_a_connection_made_elsewhere_is_refused(cluster, make_engine):
    engine = make_engine("quorlite://", creator=lambda: dbapi.connect(cluster.url))
    with pytest.raises(ArgumentError, match="its own connections"):
        engine.connect()


@pytest.mark.long
async def test_tokens_and_tls(protected, make_engine, monkeypatch):
    url = make_url(url_of(protected.url, f"?ca_file={protected.ca_file}"))
    with pytest.raises(OperationalError, match="refused"):
        make_engine(url).connect()
    with make_engine(url.set(password=READ_TOKEN)).begin() as connection:
        assert not inspect(connection).has_table("absent")
        with pytest.raises(OperationalError, match="read"):
            connection.execute(text("CREATE TABLE absent (id)"))
        connection.rollback()
    monkeypatch.setenv("QUORLITE_TOKEN", TOKEN)
    engine = create_async_engine(url.set(drivername="quorlite+async"))
    async with engine.connect() as connection:
        assert await connection.scalar(text("SELECT 7")) == 7
    await engine.dispose()
