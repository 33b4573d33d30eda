"""A project's own tests get a cluster of their own, and never reach the live one."""

import pytest
from django.db import OperationalError, connection
from django.test.utils import setup_test_environment, teardown_test_environment

import quorlite


@pytest.fixture(scope="module")
def live():
    with quorlite.local_cluster(nodes=1) as running, quorlite.connect(running.url) as db:
        db.sql("CREATE TABLE live (a)")
        yield running
        assert db.sql("SELECT name FROM sqlite_master").rows == [["live"]]


@pytest.fixture
def run_beside_live(run, live):
    databases = {"default": {"HOST": live.url}, "replica": {"TEST": {"MIRROR": "default"}}}
    variables = {"QUORLITE_URL": live.url, "DJANGO_SETTINGS_MODULE": "shop.settings"}
    return lambda *arguments: run(databases, *arguments, **variables)


def test_a_database_without_a_test_cluster_is_refused(shop):
    connection.close()
    setup_test_environment()
    try:
        with pytest.raises(OperationalError, match="may not use the live cluster"):
            shop.Account.objects.count()
    finally:
        teardown_test_environment()


@pytest.mark.long
def test_in_parallel(run_beside_live, tmp_path):
    output = run_beside_live("manage.py", "test", "shop", "--parallel=2")
    assert "Cloning" in output
    assert "Ran 2 tests" in output
    assert not list(tmp_path.iterdir())


@pytest.mark.long
def test_keepdb_keeps_the_migrated_cluster(run_beside_live, tmp_path):
    keeping = ("manage.py", "test", "shop", "--keepdb", "-v2")
    assert "Applying shop.0001" in run_beside_live(*keeping)
    assert "No migrations to apply" in run_beside_live(*keeping)
    assert [path.name for path in tmp_path.iterdir()] == [".quorlite-test"]


@pytest.mark.long
def test_under_pytest_django(run_beside_live):
    plugins = ("--disable-plugin-autoload", "-p", "pytest_django.plugin", "-p", "xdist")
    alone = ("--config-file=/dev/null", "--noconftest", "-p", "no:cacheprovider")
    assert "2 passed" in run_beside_live("-m", "pytest", *plugins, *alone, "-n1", "shop/tests.py")
