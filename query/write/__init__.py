"""Turns INSERT, UPDATE, DELETE and changes of schema into the writes of a transaction.

Start at `dml` for a write. It runs the statement through `change_capture`, with the triggers that
`firing` installs and the ids from `new_ids`, and has `enforcement` fetch parents and children.
Start at `ddl` for a change of schema.

Of the parts of `query/`, it may import `parse`, `schema`, `scratch`, `analysis`, `search`,
`planner`, `execute` and `matview`.
"""
