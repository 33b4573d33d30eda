"""Describes the tables, views and indexes, and how their rows and keys are stored.

Of the parts of `query/`, it may import `parse`.
"""
