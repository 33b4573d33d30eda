"""These run under `manage.py test` and pytest-django, with the settings of a live cluster."""

from django.db import OperationalError, connection
from django.test import TestCase, TransactionTestCase

import quorlite
from shop.models import Account

try:
    connection.ensure_connection()
except (OperationalError, RuntimeError):  # The second is pytest-django's own refusal.
    REACHED_ON_IMPORT = False
else:
    REACHED_ON_IMPORT = connection.introspection.table_names() == ["live"]


class InATransaction(TestCase):
    def test_the_database_is_new(self):
        Account.objects.create(name="ada")
        assert Account.objects.count() == 1
        assert "live" not in connection.introspection.table_names()
        assert not REACHED_ON_IMPORT


class WithCommits(TransactionTestCase):
    databases = "__all__"

    def test_a_mirror_and_the_plain_client_see_the_same_cluster(self):
        Account.objects.create(name="ada")
        assert Account.objects.using("replica").count() == 1
        with quorlite.connect() as db:
            assert db.sql("SELECT name FROM shop_account").rows == [["ada"]]
