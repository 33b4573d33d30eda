"""Builds a node's TLS contexts from the files that its config names."""

import ssl
from dataclasses import dataclass
from pathlib import Path

from quorlite.protocol.errors import StartupError
from quorlite.server.config.file import TlsConfig


@dataclass(frozen=True)
class Tls:
    """Holds a node's TLS contexts: for its clients, and for each direction between peers."""

    for_clients: ssl.SSLContext
    # Between peers both ends show a certificate, and only the cluster's own authority counts.
    accepting: ssl.SSLContext
    dialling: ssl.SSLContext
    ca_file: Path


def load_tls(files: TlsConfig, config_directory: Path, name: str) -> Tls:
    certificate, key, authority = (
        _readable(config_directory / file.replace("{name}", name))
        for file in (files.cert_file, files.key_file, files.ca_file)
    )
    tls = Tls(
        ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER),
        ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER),
        ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT),
        authority,
    )
    try:
        for context in (tls.for_clients, tls.accepting, tls.dialling):
            # With no password given, OpenSSL would ask for one at the terminal.
            context.load_cert_chain(certificate, key, password="")
    except OSError:
        raise StartupError(
            f"{certificate} and {key} must be a certificate and its own key, in PEM form and "
            "with no password."
        ) from None
    try:
        for context in (tls.accepting, tls.dialling):
            context.minimum_version = ssl.TLSVersion.TLSv1_3
            context.verify_mode = ssl.CERT_REQUIRED
            context.load_verify_locations(authority)
    except OSError:
        raise StartupError(f"{authority} must hold certificates in PEM form.") from None
    return tls


def _readable(path: Path) -> Path:
    """Check that a file can be opened, since OpenSSL does not say which one it could not."""
    try:
        path.open("rb").close()
    except OSError as failure:
        raise StartupError(f"Cannot read the TLS file {path}: {failure.strerror}.") from None
    return path
