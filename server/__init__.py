"""Wires one process together: config, the node and its HTTP API."""
