"""Serves change feeds: the commits to a table or a prefix, in order.

It may import the rest of `coordinator/`, none of which imports it.
"""
