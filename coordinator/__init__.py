"""Runs transactions at the node that a client is talking to, and commits them in two phases.

A request enters through `requests` or `interactive`, and `operations` runs it in a `transaction`.
Every write then goes through `proposal.build_proposal` and `commit.Committer.commit`.

It may import `replication/`, `nodes/` and `protocol/`.
"""
