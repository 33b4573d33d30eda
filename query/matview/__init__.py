"""Defines materialized views, and computes what a row's change does to a group.

Of the parts of `query/`, it may import `parse`, `schema`, `scratch`, `analysis`, `planner` and
`execute`.
"""
