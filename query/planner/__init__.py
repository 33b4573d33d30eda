"""Chooses by cost where each part of a statement runs, and which rows move.

Of the parts of `query/`, it may import `parse`, `schema`, `scratch` and `analysis`.
"""
