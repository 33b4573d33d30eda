"""Holds the SQL functions that Quorlite adds to SQLite, most of them for Django and peewee.

`table` lists them all, each with a kind that says where it may run. Indexes store what the pure
ones give, so those parse their own input rather than leave it to a library that changes with
Python. Whoever changes what one gives must change `BUILD` in nodes/sqlite.py.
"""
