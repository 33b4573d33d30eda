"""Is Django's database backend `quorlite.django`, and docs/django.md is its manual.

It is Django's SQLite backend over `quorlite.dbapi`, so it writes the same SQL and has the same
`vendor`. The nodes supply the functions that the SQLite backend would register.

    reruns      Runs a function or a request again after a conflict.
    settings    Reads an entry of `DATABASES`.
    creation    Starts and stops the clusters of a test run.
    base        Connects, and keeps Django's idea of a transaction true.
"""

from quorlite.django.reruns import RerunMiddleware, outcome_is_unknown, transactional

__all__ = ["RerunMiddleware", "outcome_is_unknown", "transactional"]
