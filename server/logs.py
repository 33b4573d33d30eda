"""A node's log."""

import logging


def start_logging(node: str) -> None:
    logging.basicConfig(level=logging.INFO, format=f"%(asctime)s {node} %(message)s")
