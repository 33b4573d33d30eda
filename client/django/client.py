"""Has `manage.py dbshell` run `quorlite shell`."""

import os
import sys
from collections.abc import Mapping, Sequence
from typing import Any

from django.db.backends.base.client import BaseDatabaseClient

from quorlite.django.settings import connect_arguments
from quorlite.protocol.credentials import CA_FILE_VARIABLE, TOKEN_VARIABLE


class DatabaseClient(BaseDatabaseClient):  # type: ignore[misc]
    executable_name = "quorlite"

    @classmethod
    def settings_to_cmd_args_env(
        cls, settings_dict: Mapping[str, Any], parameters: Sequence[str]
    ) -> tuple[list[str], dict[str, str]]:
        """Return the command, with the token in its environment, where `ps` does not show it."""
        given = connect_arguments(settings_dict)
        command = [sys.executable, "-P", "-m", "quorlite.cli", "shell"]
        secrets = {TOKEN_VARIABLE: given.get("token"), CA_FILE_VARIABLE: given.get("ca_file")}
        environment = {name: os.fspath(value) for name, value in secrets.items() if value}
        return [*command, "--url", ",".join(given["url"]), *parameters], environment
