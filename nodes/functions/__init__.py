"""Holds the SQL functions that Quorlite adds to SQLite."""
