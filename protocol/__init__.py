"""Defines what nodes and clients say to each other, and the runtime that carries it.

It imports no other part of Quorlite.
"""
