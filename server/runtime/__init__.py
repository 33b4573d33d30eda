"""Gives a node its real disk, sockets and threads.

Of the parts of `server/`, it may import `config`.
"""
