import json
import os
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import django
import pytest
from django.core.management import call_command
from django.db import connection, connections

import quorlite

PROJECT = Path(__file__).parent / "project"


@pytest.fixture(scope="session")
def cluster():
    """One node, in place of the shared three, since these tests own every table."""
    with quorlite.local_cluster(nodes=1) as running:
        yield running


@pytest.fixture(scope="session")
def project(cluster):
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(PROJECT)
        patch.setenv("DJANGO_SETTINGS_MODULE", "shop.settings")
        patch.setenv("SHOP_DATABASES", json.dumps({"default": {"HOST": cluster.url}}))
        django.setup()
    call_command("migrate", verbosity=0)


@pytest.fixture
def shop(project):
    """The models, with one account. The connection's settings are put back afterwards."""
    from shop import models

    settings = dict(connection.settings_dict)
    models.Account.objects.all().delete()
    models.Account.objects.create(pk=1, name="ada", balance=10)
    yield models
    connections.close_all()
    connection.settings_dict.update(settings)


@pytest.fixture
def reconnect(shop):
    def with_settings(**settings):
        connection.close()
        connection.settings_dict.update(settings)

    return with_settings


@pytest.fixture
def other(cluster):
    """Another client of the same cluster."""
    with closing(quorlite.dbapi.connect(cluster.url, isolation_level=None)) as client:
        yield client


@pytest.fixture
def run(tmp_path):
    """Run Python with the project's settings and these `DATABASES`, and return what it prints."""

    def run_python(databases, *arguments, **variables):
        environment = os.environ | variables
        environment |= {"SHOP_DATABASES": json.dumps(databases), "PYTHONPATH": str(PROJECT)}
        command = [str(PROJECT / each) if each.endswith(".py") else each for each in arguments]
        done = subprocess.run(
            [sys.executable, *command],
            cwd=tmp_path,
            env=environment,
            text=True,
            capture_output=True,
        )
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout + done.stderr

    return run_python
