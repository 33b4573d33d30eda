"""A project's models, migrations, commands and admin work as they do on SQLite."""

import statistics
from datetime import UTC, date, datetime, timedelta
from io import StringIO
from zoneinfo import ZoneInfo

import pytest
from django.core.management import call_command
from django.db import IntegrityError, NotSupportedError, connection, migrations, models, transaction
from django.db.migrations.loader import MigrationLoader
from django.db.models import F, StdDev
from django.db.models.functions import ExtractMonth, TruncDay
from django.test import Client
from django.test.utils import CaptureQueriesContext
from django.utils import timezone

import quorlite

NEW_YEARS_EVE = datetime(2023, 12, 31, 23, 30, tzinfo=UTC)


def test_lookups_that_need_functions(shop):
    for hours in (0, 5, 60):
        shop.Order.objects.create(
            account_id=1,
            placed=NEW_YEARS_EVE - timedelta(hours=hours),
            due=date(2024 + hours, 1, 1),
            takes=timedelta(hours=hours),
            details={"hours": hours, "tags": ["a"]},
        )
    orders, tokyo = shop.Order.objects.order_by("pk"), ZoneInfo("Asia/Tokyo")
    assert orders.filter(placed__date=date(2024, 1, 1)).count() == 1
    assert orders.filter(placed__month=12).count() == 2
    days = orders.values_list(TruncDay("placed", tzinfo=tokyo), flat=True)
    assert list(days) == [datetime(2024, 1, 1, tzinfo=tokyo)] * 2 + [
        datetime(2023, 12, 29, tzinfo=tokyo)
    ]
    assert set(orders.values_list(F("placed") + F("takes"), flat=True)) == {NEW_YEARS_EVE}
    assert orders.filter(account__name__iregex="^A.a$", details__hours__gt=1).count() == 2
    assert set(orders.order_by("?")) == set(orders)
    spread = orders.aggregate(it=StdDev(F("due__year") * 1))["it"]
    assert spread == statistics.pstdev([0, 5, 60])


def test_replicas_filter_by_a_date_in_utc(shop, cluster):
    for days in range(20):
        shop.Order.objects.create(account_id=1, placed=NEW_YEARS_EVE + timedelta(days=days))
    with timezone.override(UTC), quorlite.connect(cluster.url) as db:
        sql, params = shop.Order.objects.filter(placed__month=12).query.sql_with_params()
        result = db.sql(sql.replace("%s", "?"), params)
    assert len(result.rows) == result.stats["rows_read"] == 1


def command(*arguments, **options):
    call_command(*arguments, stdout=(output := StringIO()), **options)
    return output.getvalue()


@pytest.mark.long
def test_inspectdb_shows_the_projects_tables_alone(shop):
    models_text = command("inspectdb")
    assert "details = models.JSONField()" in models_text
    assert "class Kv" not in models_text


@pytest.mark.long
def test_a_dump_survives_a_flush(shop, tmp_path):
    shop.Order.objects.create(account_id=1, placed=NEW_YEARS_EVE, details={"a": [1]})
    (tmp_path / "shop.json").write_text(dump := command("dumpdata", "shop"))
    command("flush", interactive=False)
    assert command("dumpdata", "shop").strip() == "[]"
    command("loaddata", tmp_path / "shop.json")
    assert command("dumpdata", "shop") == dump
    assert shop.Account.objects.create(name="next").pk == 2


def test_the_admin_edits_a_row(shop):
    from django.contrib.auth.models import User

    client = Client()
    client.force_login(User.objects.create_superuser("keeper"))
    client.post("/admin/shop/account/1/change/", {"name": "ada", "balance": 25})
    assert b"was changed successfully" in client.get("/admin/shop/account/?q=ad").content
    assert shop.Account.objects.get().balance == 25


def migrate(*operations):
    migration = type("Migration", (migrations.Migration,), {"operations": operations})("x", "shop")
    state = MigrationLoader(connection).project_state()
    with connection.schema_editor() as editor:
        migration.apply(state, editor)


def rename_length(length):
    return migrations.AlterField(
        "account", "name", models.CharField(max_length=length, unique=True)
    )


def test_rebuilding_a_parent_keeps_its_children(shop):
    order = shop.Order.objects.create(account_id=1)
    # This is what `loaddata` does, and it must not turn foreign keys on amid the migration.
    toggle = migrations.RunPython(lambda *_: connection.enable_constraint_checking())
    migrate(toggle, rename_length(41))
    assert shop.Order.objects.get(account__name="ada") == order


def lose_the_transaction(*_):
    with connection.cursor() as cursor:
        cursor.execute("SELECT zeroblob(20000000), zeroblob(20000000)")


@pytest.mark.parametrize(
    ("step", "message"),
    [
        (migrations.RunSQL("DELETE FROM shop_account"), "invalid foreign key"),
        (migrations.RunSQL("SELECT nothing_like_it"), "no such column"),
        (migrations.RunPython(lose_the_transaction), "result_bytes"),
    ],
)
def test_a_failed_migration_leaves_nothing_behind(shop, other, step, message):
    shop.Order.objects.create(account_id=1)
    schema = other.execute("SELECT * FROM sqlite_master").fetchall()
    with pytest.raises(Exception, match=message) as raised:
        migrate(rename_length(42), step)
    assert "An earlier error" not in str(raised.value)
    assert not connection.in_atomic_block
    assert other.execute("SELECT * FROM sqlite_master").fetchall() == schema
    with pytest.raises(IntegrityError), transaction.atomic():
        shop.Order.objects.create(account_id=404)


def test_an_index_on_the_local_month_is_refused(shop):
    index = models.Index(ExtractMonth("placed"), name="by_month")
    with pytest.raises(NotSupportedError, match="time zones"):
        migrate(migrations.AddIndex("order", index))


def test_the_log_shows_parameters_as_sql(shop):
    with CaptureQueriesContext(connection) as queries:
        shop.Order.objects.filter(account__name="o'clock", due=date(2024, 1, 2)).exists()
    assert "'o''clock'" in queries[0]["sql"]
    assert "'2024-01-02'" in queries[0]["sql"]
