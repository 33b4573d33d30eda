"""Moves tables between a cluster and a SQLite file, for backup, import and export.

Of the parts of `cli/`, it may import `common` and `formats`.
"""
