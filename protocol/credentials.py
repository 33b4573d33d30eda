"""Names where nodes and clients find their secrets, and says what a token looks like."""

import re
from typing import NamedTuple

TOKEN_VARIABLE = "QUORLITE_TOKEN"
READ_TOKEN_VARIABLE = "QUORLITE_READ_TOKEN"
CLUSTER_SECRET_VARIABLE = "QUORLITE_CLUSTER_SECRET"
CA_FILE_VARIABLE = "QUORLITE_CA_FILE"

# It travels in a header.
TOKEN = re.compile(r"[!-~]{1,1024}")
TOKEN_FORM = "1 to 1,024 printable ASCII characters with no space"


class Caller(NamedTuple):
    """Says which token a request came with, without holding the token."""

    read_only: bool = False
    # This is its place among the node's tokens of that kind.
    number: int = 0
