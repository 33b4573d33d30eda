"""Lists every route of the API."""

from quorlite.server.api import (
    backup_routes,
    cluster_routes,
    data_routes,
    hrana_routes,
    monitoring_routes,
    partition_routes,
    setting_routes,
    verify_routes,
    watch_routes,
)

ROUTES = (
    *monitoring_routes.ROUTES,
    *data_routes.ROUTES,
    *watch_routes.ROUTES,
    *cluster_routes.ROUTES,
    *setting_routes.ROUTES,
    *verify_routes.ROUTES,
    *backup_routes.ROUTES,
    *partition_routes.ROUTES,
    *hrana_routes.ROUTES,
)
