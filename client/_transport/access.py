"""Decides which token a client sends, and which certificates it trusts."""

import os
import ssl
from dataclasses import dataclass

from quorlite.protocol.addresses import is_loopback, split_address
from quorlite.protocol.credentials import CA_FILE_VARIABLE, TOKEN, TOKEN_FORM, TOKEN_VARIABLE
from quorlite.protocol.errors import BadRequest

CaFile = str | os.PathLike[str]


@dataclass(frozen=True, repr=False)
class Access:
    """Holds a client's token and TLS settings."""

    token: str | None
    # A transport that has this uses it for every connection, whatever a node says of the others.
    tls: ssl.SSLContext | None
    # A token that was given for loopback, as through a tunnel, must not leave it unencrypted.
    keeps_to_loopback: bool

    def url_of(self, address: str) -> str | None:
        """Return the URL of a node that the cluster lists, unless it is less safe than ours."""
        try:
            host, _ = split_address(address)
        except ValueError:
            return None
        if self.keeps_to_loopback and not is_loopback(host):
            return None
        return f"{'https' if self.tls else 'http'}://{address.lower()}"


# This sends no token and uses no TLS. It is for nodes that the caller has started itself.
PLAIN_HTTP = Access(token=None, tls=None, keeps_to_loopback=False)


def access_to(urls: list[str], token: str | None, ca_file: CaFile | None) -> Access:
    """Check the token and the CA file against these URLs, and return the settings for them.

    The URLs must come from `node_urls`, which gives them all one scheme.
    """
    source = "token"
    if token is None:
        source, token = TOKEN_VARIABLE, os.environ.get(TOKEN_VARIABLE, "")
    if not isinstance(token, str) or (token.strip() and not TOKEN.fullmatch(token.strip())):
        raise BadRequest(f"{source} must be {TOKEN_FORM}.")
    token = token.strip() or None
    if urls[0].startswith("https://"):
        return Access(token, _tls_context(ca_file or os.environ.get(CA_FILE_VARIABLE)), False)
    if ca_file:
        raise BadRequest(f"ca_file is for https:// URLs, and {urls[0]} is not one.")
    hosts = (split_address(url.removeprefix("http://"))[0] for url in urls)
    is_local = all(map(is_loopback, hosts))
    if token and not is_local and os.environ.get(CA_FILE_VARIABLE):
        raise BadRequest(
            f"{CA_FILE_VARIABLE} is set, and yet http:// would send the token in clear. Use "
            "https:// URLs, or unset it."
        )
    return Access(token, None, token is not None and is_local)


def _tls_context(ca_file: CaFile | None) -> ssl.SSLContext:
    try:
        return ssl.create_default_context(cafile=ca_file or None)
    except ssl.SSLError:
        raise BadRequest(f"The CA file {ca_file} must hold certificates in PEM form.") from None
    except OSError as error:
        raise BadRequest(f"Cannot read the CA file {ca_file}: {error.strerror}.") from None
