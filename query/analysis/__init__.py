"""Works out which rows of which tables a statement can depend on.

Of the parts of `query/`, it may import `parse`, `schema` and `scratch`.
"""
