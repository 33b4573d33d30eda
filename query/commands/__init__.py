"""Runs PRAGMA, VACUUM and the statements on savepoints, and follows a connection's state.

Nodes keep nothing for a connection. Its settings and counters come with each statement, and last
here only as long as the transaction.
"""
