"""Carries a plan out: reads rows by key, and runs fragments on the replicas.

Of the parts of `query/`, it may import `parse`, `schema`, `scratch`, `analysis` and `planner`.
"""
