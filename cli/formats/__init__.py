"""Reads and writes CSV, TSV and JSON, without knowing where the rows go.

Of the parts of `cli/`, it may import `common`.
"""
