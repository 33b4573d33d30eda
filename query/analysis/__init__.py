"""Works out which rows of which tables a statement can depend on.

Start at `compile.compile_statement`. It has SQLite check the statement, and has `analyzer` build
its `Shape`, which the planner works from.

Of the parts of `query/`, it may import `parse`, `schema` and `scratch`.
"""
