"""Implements every operation once, as coroutines. These are the asyncio API.

Of the parts of `client/`, it may import `_wire` and `_transport`.
"""
