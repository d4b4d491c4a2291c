"""The `treadle` command."""

from treadle.cli.commands import main as main
