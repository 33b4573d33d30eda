"""Writes tables, queries and keys to files.

Of the parts of `cli/`, it may import `common`, `formats`, `transfer`, `backup` and `importer`.
"""
