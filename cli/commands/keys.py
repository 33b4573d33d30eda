"""Defines `quorlite get`, `put`, `delete` and `scan`."""

import json
import os
import re
import sys

import click

import quorlite
from quorlite.cli.commands.options import url_option
from quorlite.cli.common.exact_json import DECODER, MEANT_AS_JSON, on_one_line
from quorlite.cli.common.failure import Failure
from quorlite.cli.common.terminal import echo_json, printable, quoted

if_version_option = click.option(
    "--if-version",
    type=click.IntRange(min=0),
    metavar="VERSION",
    help="Only if the key is at this version; 0 means absent.",
)
as_of_option = click.option(
    "--as-of", type=click.IntRange(min=0), metavar="VERSION", help="As it was at this version."
)


class TakesNegativeNumbers(click.Command):
    """Lets `-5` through as an argument, and still refuses a mistyped option."""

    ignore_unknown_options = True

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        options = [name for parameter in self.get_params(ctx) for name in parameter.opts]
        for argument in args[: args.index("--")] if "--" in args else args:
            if re.match(r"-\D", argument) and argument.partition("=")[0] not in options:
                raise click.NoSuchOption(argument, ctx=ctx)
        return super().parse_args(ctx, args)


@click.command()
@click.argument("key")
@click.option("--stale", is_flag=True, help="Read one replica: needs no majority, may be old.")
@click.option(
    "--with-version", is_flag=True, help="Print an object of key, value, version and any ttl."
)
@click.option("--bytes", "as_bytes", is_flag=True, help="Write a value of bytes as it is.")
@as_of_option
@url_option
def get(
    key: str, stale: bool, with_version: bool, as_bytes: bool, as_of: int | None, url: str | None
) -> None:
    """Print a key's value as JSON."""
    if as_bytes and (with_version or sys.stdout.isatty()):
        raise click.UsageError("--bytes writes the value alone, and to a file or a pipe.")
    with quorlite.connect(url) as db:
        item = db.get_item(key, stale=stale, as_of=as_of)
    if item is None:
        raise Failure(f"There is no key {quoted(key)}.")
    if not as_bytes:
        echo_json(_item_json(item) if with_version else item.json)
    elif isinstance(item.value, bytes):
        sys.stdout.buffer.write(item.value)
    else:
        raise Failure(f"The value of {quoted(key)} is not bytes.")


@click.command(cls=TakesNegativeNumbers)
@click.argument("key")
@click.argument("value")
@click.option("--string", is_flag=True, help="Store VALUE as a string, whatever it looks like.")
@click.option("--bytes", "as_bytes", is_flag=True, help="Store VALUE, or the input, as bytes.")
@click.option("--ttl", type=float, metavar="SECONDS", help="Delete the key after this long.")
@click.option("--keep-ttl", is_flag=True, help="Keep the key's deadline, which a put clears.")
@if_version_option
@url_option
def put(
    key: str,
    value: str,
    string: bool,
    as_bytes: bool,
    ttl: float | None,
    keep_ttl: bool,
    if_version: int | None,
    url: str | None,
) -> None:
    """Store a value and print its version.

    VALUE is JSON, or - to read JSON from standard input. Plain words, such as hello, are stored as
    a string. Text that looks like JSON and is not, such as {a: 1} or 0042, is refused.
    """
    stored: bytes | str | quorlite.RawJSON
    if as_bytes and string:
        raise click.UsageError("Give --bytes or --string, and not both.")
    if as_bytes:
        stored = sys.stdin.buffer.read() if value == "-" else os.fsencode(value)
    else:
        text = _read_standard_input() if value == "-" else value
        plain_words = value != "-" and not MEANT_AS_JSON.match(text)
        stored = text if string or plain_words else _checked_json(text)
    with quorlite.connect(url) as db:
        click.echo(db.put(key, stored, if_version=if_version, ttl=ttl, keep_ttl=keep_ttl))


@click.command()
@click.argument("key")
@if_version_option
@url_option
def delete(key: str, if_version: int | None, url: str | None) -> None:
    """Delete a key, and say whether it was there."""
    with quorlite.connect(url) as db:
        deleted = db.delete(key, if_version=if_version)
    click.echo(f"Deleted {quoted(key)}." if deleted else f"There was no key {quoted(key)}.")


@click.command()
@click.argument("prefix_argument", metavar="[PREFIX]", required=False)
@click.option("--prefix", metavar="PREFIX", help="The same as the argument.")
@click.option("--start", metavar="KEY", help="Only this key and those after it.")
@click.option("--end", metavar="KEY", help="Only the keys before this one.")
@click.option("--limit", type=click.IntRange(min=0), metavar="N", help="At most this many.")
@click.option("--reverse", is_flag=True, help="Last key first.")
@as_of_option
@url_option
def scan(
    prefix_argument: str | None,
    prefix: str | None,
    start: str | None,
    end: str | None,
    limit: int | None,
    reverse: bool,
    as_of: int | None,
    url: str | None,
) -> None:
    """List keys and values in order, from one snapshot.

    Into a pipe or a file it writes JSON Lines of key, value, version and any ttl.
    """
    if prefix_argument is not None and prefix is not None:
        raise click.UsageError("Give the prefix once, as the argument or as --prefix.")
    prefix = prefix_argument or prefix or ""
    to_terminal = sys.stdout.isatty()
    with quorlite.connect(url) as db:
        for item in db.scan(
            prefix, start=start, end=end, limit=limit, reverse=reverse, as_of=as_of
        ):
            if to_terminal:
                key = click.style(printable(item.key), bold=True)
                click.echo(f"{key}  {printable(on_one_line(item.json))}")
            else:
                echo_json(_item_json(item))


def _item_json(item: quorlite.Item) -> str:
    key = json.dumps(item.key, ensure_ascii=False)
    ttl = "" if item.ttl is None else f',"ttl":{item.ttl}'
    return f'{{"key":{key},"value":{on_one_line(item.json)},"version":{item.version}{ttl}}}'


def _read_standard_input() -> str:
    try:
        return sys.stdin.buffer.read().decode("utf-8-sig")
    except UnicodeDecodeError:
        raise Failure("Standard input is not UTF-8 text.") from None


def _checked_json(text: str) -> quorlite.RawJSON:
    try:
        DECODER.decode(text)
    except RecursionError:
        raise Failure("The value is nested too deeply.") from None
    except ValueError as error:
        raise Failure(
            f"The value is not valid JSON ({error}); mend it, or add --string to store it as text."
        ) from None
    return quorlite.RawJSON(text.strip())
