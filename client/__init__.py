"""Quorlite's Python client."""
