"""Loads a node's secrets and TLS, and checks that they suffice for the addresses it listens on."""

from dataclasses import dataclass
from pathlib import Path

from quorlite.protocol.addresses import is_loopback, split_address
from quorlite.protocol.credentials import CLUSTER_SECRET_VARIABLE, TOKEN_VARIABLE
from quorlite.protocol.errors import StartupError
from quorlite.server.config.credentials import Credentials, load_credentials
from quorlite.server.config.file import Config
from quorlite.server.config.tls import Tls, load_tls

# Nothing slows down guessing, so a secret's length is its whole strength.
GUESSABLE_BYTES = 16


@dataclass(frozen=True)
class Protection:
    """Holds a node's secrets and TLS contexts, with any warnings to log about them."""

    credentials: Credentials
    tls: Tls | None
    warnings: list[str]


def load_protection(config: Config, config_directory: Path, name: str) -> Protection:
    credentials = load_credentials(config, config_directory)
    tls = load_tls(config.tls, config_directory, name) if config.tls else None
    node, warnings = config.nodes[name], []
    listening = (node.listen_http, node.listen_peer)
    if exposed := [each for each in listening if not is_loopback(split_address(each)[0])]:
        _require_secrets(credentials, exposed[0])
        if not tls:
            warnings.append(
                "Tokens and data cross the network unencrypted; add a [tls] table to the config."
            )
        secrets = (*credentials.tokens, *credentials.read_tokens, *credentials.cluster_secrets)
        if min(map(len, secrets)) < GUESSABLE_BYTES:
            warnings.append(
                "A token or the cluster secret is short enough to guess; make one with "
                "`openssl rand -hex 32`."
            )
    return Protection(credentials, tls, warnings)


def _require_secrets(credentials: Credentials, address: str) -> None:
    needed = {
        f"{TOKEN_VARIABLE} (or token_file)": credentials.tokens,
        f"{CLUSTER_SECRET_VARIABLE} (or cluster_secret_file)": credentials.cluster_secrets,
    }
    if missing := [name for name, given in needed.items() if not given]:
        raise StartupError(
            f"Refusing to listen on {address} unprotected; set {' and '.join(missing)}, "
            "or use a loopback address such as 127.0.0.1."
        )
