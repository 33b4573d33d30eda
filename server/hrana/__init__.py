"""Speaks Hrana, the protocol of libSQL's clients."""
