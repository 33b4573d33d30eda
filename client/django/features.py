"""Tells Django what a cluster can do that one SQLite cannot."""

from django.db.backends.sqlite3 import features as sqlite


class DatabaseFeatures(sqlite.DatabaseFeatures):  # type: ignore[misc]
    has_select_for_update = True
    has_select_for_update_nowait = True
    has_select_for_update_skip_locked = True
    has_select_for_update_of = True
    has_select_for_no_key_update = True
    test_db_allows_multiple_connections = True

    # Django would ask the `sqlite3` of this Python for these, but it is the nodes' that counts.
    supports_json_field = True
    supports_aggregate_order_by_clause = True
    supports_uuid7_function = True
    # This sizes the batches of `bulk_create` and the like, well within a statement's limits.
    max_query_params = 999
