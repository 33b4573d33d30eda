"""Transactions, two-phase commit, recovery and global deadlock detection."""
