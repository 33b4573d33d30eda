"""Reads tables in bulk, for backups, Dask and watchers.

Of the parts of `query/`, it may import `parse`, `schema`, `scratch`, `analysis`, `planner`,
`execute`, `matview`, `write` and `rebuild`.
"""
