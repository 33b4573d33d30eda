"""Reads a node's config file, secrets and certificates.

Of the parts of `server/`, it may import none of the others.
"""
