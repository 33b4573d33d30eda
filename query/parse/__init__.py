"""Cuts SQL text into tokens and clauses, with no knowledge of any schema.

Of the parts of `query/`, it may import none of the others.
"""
