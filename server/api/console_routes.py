"""Serves the console's files. They hold nothing of the cluster, so they need no token."""

from functools import cache
from importlib.resources import files

from quorlite.server.api.route import Document, Route
from quorlite.server.host import Host

# Sent as one script, in this order.
SCRIPTS = (
    *("page", "json", "api"),
    *("charts", "cluster"),
    *("key_list", "key_editor"),
    *("plan", "results", "schema", "history", "sql"),
    *("activity", "main"),
)

# With trusted types and no policy, the browser refuses to parse any string as markup.
POLICY = (
    "default-src 'none'; script-src 'self'; style-src 'self'; connect-src 'self'; img-src data:; "
    "base-uri 'none'; form-action 'none'; frame-ancestors 'none'; "
    "require-trusted-types-for 'script'; trusted-types 'none'"
)


@cache
def _document(kind: str, *names: str) -> Document:
    folder = files("quorlite.server") / "console"
    headers = {
        "Content-Type": f"text/{kind}; charset=utf-8",
        "Content-Security-Policy": POLICY,
        "X-Content-Type-Options": "nosniff",
        "Cache-Control": "no-cache",
    }
    return Document(b"\n".join((folder / name).read_bytes() for name in names), headers)


def console(_: Host) -> Document:
    return _document("html", "index.html")


def console_style(_: Host) -> Document:
    return _document("css", "console.css")


def console_script(_: Host) -> Document:
    return _document("javascript", *(f"{name}.js" for name in SCRIPTS))


ROUTES = (
    Route("GET", "/", "The console", Document, on_host=console, public=True),
    Route("GET", "/console.css", "Its style", Document, on_host=console_style, public=True),
    Route("GET", "/console.js", "Its script", Document, on_host=console_script, public=True),
)
