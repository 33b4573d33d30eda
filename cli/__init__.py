"""The `quorlite` command."""
