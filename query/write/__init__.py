"""Turns INSERT, UPDATE, DELETE and changes of schema into the writes of a transaction.

Of the parts of `query/`, it may import `parse`, `schema`, `scratch`, `analysis`, `planner`,
`execute` and `matview`.
"""
