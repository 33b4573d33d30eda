"""The config file."""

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

from quorlite.protocol.catalog import Plan
from quorlite.protocol.errors import StartupError
from quorlite.protocol.limits import Limits
from quorlite.server.validation import describe


def split_address(address: str) -> tuple[str, int]:
    host, _, port = address.rpartition(":")
    if not (host and port.isascii() and port.isdigit() and 0 < int(port) < 65536):
        raise ValueError(f"{address!r} is not of the form HOST:PORT")
    return host.strip("[]"), int(port)


def _address(address: str) -> str:
    split_address(address)
    return address


Address = Annotated[str, AfterValidator(_address)]
NodeName = Annotated[str, StringConstraints(pattern=r"^[A-Za-z0-9][A-Za-z0-9_.-]{0,62}$")]


class NodeConfig(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True)

    http: Address
    peer: Address


class Config(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True)

    replicas: Literal[1, 3, 5] = 3
    shards: Annotated[int, Field(ge=1, le=1024)] = 64
    nodes: Annotated[dict[NodeName, NodeConfig], Field(min_length=1)]
    limits: Limits = Limits()

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.replicas > len(self.nodes):
            raise ValueError(
                f"replicas = {self.replicas} needs as many nodes, and {len(self.nodes)} are listed"
            )
        addresses = [address for node in self.nodes.values() for address in (node.http, node.peer)]
        for address in addresses:
            if addresses.count(address) > 1:
                raise ValueError(f"the address {address} is used twice")
        return self

    @property
    def plan(self) -> Plan:
        return Plan(tuple(self.nodes), self.replicas, self.shards)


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
