"""Options that several commands share."""

import click

from quorlite._urls import DEFAULT_URL

# The client reads the variable and holds the default, so both mean the same in Python.
url_option = click.option(
    "--url",
    metavar="URL",
    help=f"Nodes, separated by commas.  [default: $QUORLITE_URL or {DEFAULT_URL}]",
)
