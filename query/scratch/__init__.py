"""Runs SQLite on scratch databases, which hold only the rows that a statement needs.

Of the parts of `query/`, it may import `parse` and `schema`.
"""
