"""`python -m quorlite.cli`, which is how a local cluster starts its nodes."""

from quorlite.cli.main import main

main(prog_name="quorlite")
