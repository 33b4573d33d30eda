"""Gets a request answered by some node, over blocking sockets or the event loop.

Of the parts of `client/`, it may import `_wire`.
"""
