"""Judges a history for strict serializability. It shares no code with the database.

Of the parts of `chaos/`, it may import `patching` and `plants`.
"""
