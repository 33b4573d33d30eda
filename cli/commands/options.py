"""Defines the options that several commands share."""

import os
from collections.abc import Callable
from typing import Any, TypeVar

import click

from quorlite._transport.urls import DEFAULT_URL, node_urls
from quorlite.cli.formats.file_layout import FORMATS_BY_SUFFIX
from quorlite.protocol.credentials import CA_FILE_VARIABLE, TOKEN_VARIABLE

Command = TypeVar("Command", bound=Callable[..., Any])


def _in_place_of(
    variable: str, name: str, metavar: str, meaning: str
) -> Callable[[Command], Command]:
    """Make an option that sets a variable, and so holds for every client that a command opens."""

    def export(context: click.Context, _option: click.Parameter, value: str | None) -> None:
        if value == "" and variable == CA_FILE_VARIABLE:
            raise click.BadParameter("it is empty, and must name a file.")
        if value is not None:
            os.environ[variable] = context.meta[variable] = value

    text = f"{meaning}  [default: ${variable}]"
    return click.option(
        name, metavar=metavar, help=text, expose_value=False, is_eager=True, callback=export
    )


def _check_scheme(context: click.Context, _option: click.Parameter, url: str | None) -> str | None:
    """Refuse an http:// URL beside `--ca-file`, which asks for TLS even on loopback."""
    if context.meta.get(CA_FILE_VARIABLE) and (first := node_urls(url)[0]).startswith("http://"):
        raise click.UsageError(f"--ca-file is for https:// URLs, and {first} is not one.")
    return url


def url_option(command: Command) -> Command:
    """Add `--url`, and with it `--token` and `--ca-file`, which the command need not pass on."""
    command = _in_place_of(
        CA_FILE_VARIABLE, "--ca-file", "FILE", "Use TLS, and trust this authority."
    )(command)
    command = _in_place_of(TOKEN_VARIABLE, "--token", "TOKEN", "The cluster's token.")(command)
    # The client reads the variable and holds the default, so both mean the same in Python.
    text = f"Nodes, separated by commas.  [default: $QUORLITE_URL or {DEFAULT_URL}]"
    return click.option("--url", metavar="URL", help=text, callback=_check_scheme)(command)


ttl_from_now_option = click.option(
    "--ttl-from-now",
    is_flag=True,
    help="Give keys the time that they had left when the file was written, however long ago.",
)
format_option = click.option(
    "--format",
    "file_format",
    type=click.Choice(sorted(set(FORMATS_BY_SUFFIX.values()))),
    help="[default: from the file's name]",
)
database_option = click.option(
    "--database", metavar="NAME", help="One that CREATE DATABASE made, and not the cluster's own."
)
