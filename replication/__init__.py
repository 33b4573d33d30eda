"""Makes the replicas act as one, through majorities, the council, repair and membership.

It may import `nodes/` and `protocol/`.
"""
