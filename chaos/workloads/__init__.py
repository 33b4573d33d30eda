"""Defines what the clients do, and what must hold of their answers.

Of the parts of `chaos/`, it may import `patching`, `plants` and `check`.
"""
