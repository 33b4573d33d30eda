"""Builds requests and parses answers, with no I/O.

Of the parts of `client/`, it may import none of the others.
"""
