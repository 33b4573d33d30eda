"""Reads and validates the config file."""

import re
import tomllib
from pathlib import Path
from typing import Annotated, Literal, Self

from pydantic import (
    AfterValidator,
    BaseModel,
    ConfigDict,
    Field,
    StringConstraints,
    ValidationError,
    model_validator,
)

from quorlite.protocol.addresses import split_address as split_address
from quorlite.protocol.catalog import FoundingConfig
from quorlite.protocol.errors import StartupError
from quorlite.protocol.limits import Limits
from quorlite.server.config.validation import describe

_NAME = "[A-Za-z0-9][A-Za-z0-9_.-]{0,62}"


def _address(address: str) -> str:
    split_address(address)
    return address


def check_zone(zone: str) -> str:
    if not re.fullmatch(_NAME, zone):
        raise ValueError(
            "a zone is 1 to 63 letters, digits, dots, dashes or underscores, "
            "and starts with a letter or a digit"
        )
    return zone


Address = Annotated[str, AfterValidator(_address)]
# Relative to the config file.
File = Annotated[str, StringConstraints(pattern=r"^[^\x00]+$")]
NodeName = Annotated[str, StringConstraints(pattern=f"^{_NAME}$")]


class NodeConfig(BaseModel):
    """Holds the addresses that one node advertises and listens on, and its zone."""

    model_config = ConfigDict(extra="forbid", strict=True)

    # Where clients and the other nodes find it.
    http: Address
    peer: Address
    # Where it listens, which by default is the same.
    listen_http: Address = ""
    listen_peer: Address = ""
    # The nodes of one zone may fail together, as those of a rack or a building do.
    zone: Annotated[str, AfterValidator(check_zone)] = ""

    @model_validator(mode="after")
    def _listening(self) -> Self:
        self.listen_http = self.listen_http or self.http
        self.listen_peer = self.listen_peer or self.peer
        if self.listen_http == self.listen_peer:
            raise ValueError(f"the address {self.listen_http} is used twice")
        return self


class TlsConfig(BaseModel):
    """Names the files for TLS. In each path, `{name}` stands for the node's name."""

    model_config = ConfigDict(extra="forbid", strict=True)

    cert_file: File
    key_file: File
    ca_file: File


class Config(BaseModel):
    """Holds the whole config file, which every node of a cluster can share."""

    model_config = ConfigDict(extra="forbid", strict=True)

    replicas: Literal[1, 3, 5] = 3
    shards: Annotated[int, Field(ge=1, le=1024)] = 64
    nodes: Annotated[dict[NodeName, NodeConfig], Field(min_length=1)]
    limits: Limits = Limits()
    token_file: File | None = None
    read_token_file: File | None = None
    cluster_secret_file: File | None = None
    tls: TlsConfig | None = None

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        addresses = [address for node in self.nodes.values() for address in (node.http, node.peer)]
        for address in addresses:
            if addresses.count(address) > 1:
                raise ValueError(f"the address {address} is used twice")
        return self

    @property
    def plan(self) -> FoundingConfig:
        zones = {name: node.zone for name, node in self.nodes.items() if node.zone}
        return FoundingConfig(tuple(self.nodes), self.replicas, self.shards, zones)


def load_config(path: Path) -> Config:
    try:
        return Config.model_validate(tomllib.loads(path.read_text(encoding="utf-8-sig")))
    except OSError as failure:
        raise StartupError(f"Cannot read the config file {path}: {failure.strerror}.") from None
    except UnicodeDecodeError:
        raise StartupError(f"The config file {path} is not UTF-8; save it as UTF-8.") from None
    except tomllib.TOMLDecodeError as failure:
        raise StartupError(f"The config file {path} is not valid TOML: {failure}.") from None
    except ValidationError as failure:
        raise StartupError(f"The config file {path} is wrong: {describe(failure)}.") from None
