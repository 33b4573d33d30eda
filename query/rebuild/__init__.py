"""Computes unique values and materialized views afresh, in the background.

Of the parts of `query/`, it may import `parse`, `schema`, `scratch`, `analysis`, `planner`,
`execute`, `matview` and `write`.
"""
