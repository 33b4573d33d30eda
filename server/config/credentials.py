"""Reads a node's secrets from the environment, or from the files that its config names."""

import os
from dataclasses import dataclass
from pathlib import Path

from quorlite.protocol.credentials import (
    CLUSTER_SECRET_VARIABLE,
    READ_TOKEN_VARIABLE,
    TOKEN,
    TOKEN_FORM,
    TOKEN_VARIABLE,
)
from quorlite.protocol.errors import StartupError
from quorlite.server.config.file import Config


@dataclass(frozen=True, repr=False)
class Credentials:
    """Holds the tokens and cluster secrets. There are several while one is being replaced."""

    tokens: tuple[bytes, ...]
    read_tokens: tuple[bytes, ...]
    cluster_secrets: tuple[bytes, ...]


def load_credentials(config: Config, config_directory: Path) -> Credentials:
    def load(file: str | None, variable: str, are_tokens: bool) -> tuple[bytes, ...]:
        # A file comes first: the variable may be left over from a client, and be the read token.
        source = config_directory / file if file else variable
        secrets = _lines_of(source) if isinstance(source, Path) else _value_of(variable)
        if are_tokens and not all(TOKEN.fullmatch(token.decode("latin-1")) for token in secrets):
            raise StartupError(f"The token in {source} must be {TOKEN_FORM}.")
        return secrets

    tokens = load(config.token_file, TOKEN_VARIABLE, are_tokens=True)
    read_tokens = load(config.read_token_file, READ_TOKEN_VARIABLE, are_tokens=True)
    cluster_secrets = load(config.cluster_secret_file, CLUSTER_SECRET_VARIABLE, are_tokens=False)
    if read_tokens and not tokens:
        raise StartupError(
            f"A read-only token protects nothing by itself; set {TOKEN_VARIABLE} or token_file too."
        )
    if set(read_tokens) & {*tokens, *cluster_secrets}:
        raise StartupError(
            "The read-only token is also the token or the cluster secret, which would let its "
            "holders write; choose another."
        )
    return Credentials(tokens, read_tokens, cluster_secrets)


def _value_of(variable: str) -> tuple[bytes, ...]:
    secret = os.environb.get(variable.encode(), b"").strip()
    return (secret,) if secret else ()


def _lines_of(path: Path) -> tuple[bytes, ...]:
    try:
        secrets = tuple(filter(None, map(bytes.strip, path.read_bytes().splitlines())))
    except OSError as failure:
        raise StartupError(f"Cannot read the secret in {path}: {failure.strerror}.") from None
    if not secrets:
        raise StartupError(f"The file {path} is empty; put a secret in it.")
    return secrets
