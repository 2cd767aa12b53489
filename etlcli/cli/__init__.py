"""The `etl` command. Only click loads until a command runs, so that `--help` is instant."""

from etlcli.cli.commands import main

__all__ = ["main"]
