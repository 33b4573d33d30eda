"""Runs the database's part of Django's own test suite on SQLite and on Quorlite, and compares.

    uv run python suites/django_suite.py [--quick | --resume] [APP ...]

Each run's output is kept in build/suites/django-VERSION-runs.
"""

import argparse
import json
import os
import subprocess
import sys
from fnmatch import fnmatchcase
from pathlib import Path

import django
from sources import source_of
from verdict import FAILED, SKIPPED, judge

ENGINES = {"sqlite": "django.db.backends.sqlite3", "quorlite": "quorlite.django"}
QUICK = ["dates datetimes transactions transaction_hooks bulk_create introspection"]
# The apps of one line run together. More tables at once would slow every flush.
PARTS = """
    basic transactions transaction_hooks select_for_update get_or_create
    db_functions timezones dates datetimes
    backends introspection inspectdb dbshell db_utils db_typecasts
    lookup aggregation aggregation_regress annotations
    expressions expressions_case expressions_window
    queries
    model_fields
    schema
    migrations migrations2 migrate_signals migration_test_data_persistence
    constraints indexes model_indexes composite_pk field_defaults
    bulk_create update update_only_fields force_insert_update delete delete_regress
    fixtures fixtures_regress fixtures_model_package
    serializers
    admin_views
    admin_changelist admin_filters admin_inlines admin_ordering admin_utils modeladmin
    auth_tests contenttypes_tests sessions_tests sites_tests
    multiple_database test_utils async servers
    prefetch_related select_related select_related_onetoone select_related_regress
    many_to_many many_to_one many_to_one_null one_to_one m2m_regress m2m_through
    m2m_and_m2o m2m_intermediary m2m_multiple m2m_recursive m2m_signals m2m_through_regress
    generic_relations generic_relations_regress filtered_relation foreign_object
    model_inheritance model_inheritance_regress model_regress proxy_models proxy_model_inheritance
    custom_columns custom_lookups custom_managers custom_methods custom_pk datatypes
    defer defer_regress extra_regress raw_query ordering order_with_respect_to
    null_fk null_fk_ordering null_queries nested_foreign_keys m2o_recursive mutually_referential
    get_earliest_or_latest get_object_or_404 known_related_objects managers_regress reverse_lookup
    empty from_db_value field_subclassing max_lengths reserved_names string_lookup save_delete_hooks
    signals unmanaged_models swappable_models queryset_pickle pagination validation model_options
    model_forms model_formsets model_formsets_regress inline_formsets
    or_lookups xor_lookups generic_views flatpages_tests redirects_tests invalid_models_tests cache
""".strip().splitlines()

_FILES = "It tests the files or the program of Django's SQLite backend, and a cluster has neither."
_WORDING = "It wants the very words of the SQLite backend's error."
_LIMITS = "It uses getlimit() or setlimit(), and the nodes set up their own SQLite."
_ISOLATION = "It needs transactions that are not serializable."
REASONS = {
    "backends.sqlite.test_creation.*": _FILES,
    "servers.tests.LiveServerInMemoryDatabaseLockTest.*": _FILES,
    "dbshell.test_sqlite.*.test_non_zero_exit_status_when_path_to_db_is_path": _FILES,
    "backends.sqlite.tests.Tests.test_check_database_version_supported": _WORDING,
    "backends.sqlite.tests.TestTransactionMode.test_invalid_transaction_mode": _WORDING,
    "backends.sqlite.test_features.*.test_supports_json_field_operational_error": (
        "It tests the probe for JSON, which every node has."
    ),
    "backends.sqlite.*_respects_variable_limit": _LIMITS,
    "backends.sqlite.*.test_parameter_count_exceeds_variable_or_column_limit": _LIMITS,
    "delete_regress.tests.DeleteLockingTest.test_concurrent_delete": _ISOLATION,
    "get_or_create.tests.UpdateOrCreateTransactionTests.test_creation_in_transaction": _ISOLATION,
}


def outcomes_of(part: str, database: str, resume: bool) -> dict[str, str]:
    """Run some apps' tests on one database, unless resuming finds their outcomes."""
    source, apps = source_of("django"), part.split()
    runs = source.with_name(f"{source.name}-runs")
    runs.mkdir(exist_ok=True)
    report = runs / f"{apps[0]}-{len(apps)}-{database}.json"
    if not (resume and report.exists()):
        report.unlink(missing_ok=True)
        # Django's tests expect the default of their own release.
        auto_field = "AutoField" if django.VERSION < (6, 0) else "BigAutoField"
        environment = {
            "PYTHONPATH": str(Path(__file__).resolve().parent),
            "SUITE_ENGINE": ENGINES[database],
            "SUITE_AUTO_FIELD": f"django.db.models.{auto_field}",
            "SUITE_OUTCOMES": str(report),
        }
        command = [sys.executable, "runtests.py", "--settings=django_settings", "--parallel=1"]
        with report.with_suffix(".log").open("w") as log:
            subprocess.run(
                [*command, "--noinput", *apps],
                cwd=source / "tests",
                env=os.environ | environment,
                stdout=log,
                stderr=log,
            )
    if not report.exists():
        raise SystemExit(f"The tests did not run to their end. See {report.with_suffix('.log')}.")
    return json.loads(report.read_text())


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("apps", nargs="*", metavar="APP", help="run only these apps or tests")
    parser.add_argument("--quick", action="store_true", help="run the part that CI does")
    parser.add_argument("--resume", action="store_true", help="keep the outcomes of earlier runs")
    options = parser.parse_args()
    parts = [" ".join(options.apps)] if options.apps else QUICK if options.quick else PARTS
    outcomes: dict[str, dict[str, str]] = {database: {} for database in ENGINES}
    for part in parts:
        print(part.strip(), file=sys.stderr, flush=True)
        for database, found in outcomes.items():
            found |= outcomes_of(part, database, options.resume)
    title = f"Django {django.__version__}, {len(' '.join(parts).split())} test apps"
    sqlite, quorlite = outcomes["sqlite"], outcomes["quorlite"]
    is_explained = judge(title, sqlite, quorlite, REASONS)
    # SQLite skips the tests of row locks and of several connections, which must pass here.
    failed = (name for name, outcome in quorlite.items() if outcome == FAILED)
    for name in (name for name in failed if sqlite.get(name, SKIPPED) == SKIPPED):
        reason = next((REASONS[key] for key in REASONS if fnmatchcase(name, key)), None)
        print(f"  Skipped on SQLite, and failed: {name}: {reason or 'UNEXPLAINED'}")
        is_explained &= reason is not None
    return 0 if is_explained else 1


if __name__ == "__main__":
    sys.exit(main())
