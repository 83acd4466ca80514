"""The `shoal` command."""

import sys

import typer

from shoal.batch.command import batch
from shoal.bench.command import bench
from shoal.chat import chat
from shoal_proto.errors import ShoalError


def main() -> None:
    app = typer.Typer(
        help="Use a language model from the terminal. To serve one, see `launcher --help`.",
        no_args_is_help=True,
        add_completion=False,
        pretty_exceptions_enable=False,
        rich_markup_mode=None,
    )
    for command in (batch, chat, bench):
        app.command()(command)
    try:
        app(prog_name="shoal")
    except (ShoalError, OSError) as error:
        sys.exit(f"Error: {error}")
