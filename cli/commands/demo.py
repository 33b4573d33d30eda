"""Defines `quorlite demo`."""

import click


@click.command()
def demo() -> None:
    """Tour a temporary cluster, crashing its nodes under load.

    It checks what it shows, and leaves nothing behind.
    """
    from quorlite.cli.demo.tour import run_tour

    run_tour()
