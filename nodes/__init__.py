"""One node's engine: the SQLite store, the lock table and the participant."""
