"""Decides who may send a request, from its headers alone.

With a token, that settles it: a browser never adds one for another site's page. Without one the
node is on loopback, where a page in the user's browser is the one stranger who can reach it.
"""

from collections.abc import Mapping
from functools import lru_cache
from hmac import compare_digest

from aiohttp import hdrs, web

from quorlite.protocol.addresses import is_loopback, split_address
from quorlite.protocol.credentials import TOKEN_VARIABLE, Caller
from quorlite.protocol.errors import Forbidden, Unauthorized
from quorlite.server.api.routes import ROUTES
from quorlite.server.config.credentials import Credentials

_PUBLIC = {(method, route.path) for route in ROUTES if route.public for method in route.methods}
# The console's own requests, and an address that the user typed.
_OWN_SITES = ("same-origin", "none")


class Authenticator:
    """Checks a request's token or, on a node that has none, its origin and host."""

    def __init__(self, credentials: Credentials, advertised: str) -> None:
        self._tokens = credentials.tokens
        self._callers = [
            (token, Caller(read_only, number))
            for read_only, tokens in ((False, credentials.tokens), (True, credentials.read_tokens))
            for number, token in enumerate(tokens)
        ]
        self._own_name = split_address(advertised)[0].lower()

    def admit(self, request: web.BaseRequest) -> Caller:
        """Say who the caller is. Refuse one who may do nothing."""
        if not self._tokens:
            self._refuse_foreign_pages(request)
            return Caller()
        scheme, _, text = request.headers.get(hdrs.AUTHORIZATION, "").partition(" ")
        is_bearer = scheme.lower() == "bearer"
        if is_bearer:
            given = text.strip().encode() if text.isascii() else b""
            for token, caller in self._callers:
                if compare_digest(given, token):
                    return caller
        # A body would be held in memory, and a slow one would keep a request's place.
        if _is_public(request) and not request.body_exists:
            return Caller(read_only=True)
        if is_bearer:
            raise Unauthorized("The token is not this cluster's; check it.")
        raise Unauthorized(
            f"This cluster needs a token. Set {TOKEN_VARIABLE}, or send the header "
            "`Authorization: Bearer TOKEN`."
        )

    def _refuse_foreign_pages(self, request: web.BaseRequest) -> None:
        headers = request.headers
        host = headers.get(hdrs.HOST, "localhost")
        # A page whose own name has been pointed at 127.0.0.1 is, to the browser, our origin.
        if not _names_this_node(host, self._own_name):
            raise Forbidden(
                "A node with no token answers only to localhost, a loopback address or its `http` "
                "name. Use one of those in the URL, or give the cluster a token."
            )
        origin = headers.get(hdrs.ORIGIN)
        if (origin is not None and origin not in (f"http://{host}", f"https://{host}")) or (
            # A script or an image has no Origin, yet whether it loads tells if a key exists.
            headers.get("Sec-Fetch-Site", "none") not in _OWN_SITES
            and not (_is_public(request) and _follows_a_link(headers))
        ):
            raise Forbidden("Only the node's own console may use it from a web page.")


def _is_public(request: web.BaseRequest) -> bool:
    return (request.method, request.raw_path.partition("?")[0]) in _PUBLIC


def _follows_a_link(headers: Mapping[str, str]) -> bool:
    return headers.get("Sec-Fetch-Dest") == "document"


@lru_cache(maxsize=16)
def _names_this_node(host: str, own_name: str) -> bool:
    try:
        # Any port will do, since a tunnel has its own.
        name, _ = split_address(host if ":" in host.rpartition("]")[2] else f"{host}:80")
    except ValueError:
        return False
    return is_loopback(name) or name.lower() == own_name
