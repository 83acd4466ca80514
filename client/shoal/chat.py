"""`shoal chat`."""

import sys
from collections.abc import Iterator
from contextlib import closing, suppress
from typing import Annotated, Any

import typer
from msgspec.structs import asdict

from shoal._channels import root_url
from shoal._flags import DEFAULT_URL, ApiKey, printable, sampling_of, settings_of, with_model_flags
from shoal._private import NETWORK_SETTINGS
from shoal.client import Client
from shoal.engine import Engine
from shoal_proto.errors import ContextLengthError, OverloadedError

_HINT = "Ctrl-C stops an answer, /clear starts afresh, and Ctrl-D or /exit leaves."


@with_model_flags
def chat(
    *,
    url: Annotated[str | None, typer.Option(metavar="URL", help=f"A running server. Default: {DEFAULT_URL}.")] = None,
    api_key: ApiKey = None,
    system: Annotated[str | None, typer.Option(metavar="TEXT", help="A system prompt.")] = None,
    seed: Annotated[int | None, typer.Option(metavar="N", help="Makes sampled answers repeatable.")] = None,
    **flags: Any,
) -> None:
    """Chat with a running server, or with --model-id, which takes the launcher's flags."""
    options = sampling_of(flags) | {"seed": seed}
    opening = [{"role": "system", "content": system}] if system else []
    messages = list(opening)
    client: Client
    if settings := settings_of(flags, url):
        keywords = {name: value for name, value in asdict(settings).items() if name not in NETWORK_SETTINGS}
        client = Engine(keywords.pop("model_id"), **keywords)
    else:
        client = Client(root_url(url or DEFAULT_URL), api_key=api_key)
    with client:
        typer.echo(f"{printable(client.info().served_model_name)}. {_HINT}", err=True)
        for line in _lines():
            if line == "/clear":
                messages = list(opening)
                continue
            question = {"role": "user", "content": line}
            try:
                messages += [
                    question,
                    {"role": "assistant", "content": _answer(client, [*messages, question], options)},
                ]
            except ContextLengthError as error:
                typer.echo(f"{printable(str(error))} /clear starts afresh.", err=True)
            except OverloadedError:
                typer.echo("The server is busy. Try again.", err=True)


def _lines() -> Iterator[str]:
    if is_typed := sys.stdin.isatty():
        with suppress(ImportError):
            import readline  # noqa: F401 (it gives `input` editing and history)
    with suppress(EOFError, KeyboardInterrupt):
        while (line := input("> " if is_typed else "").strip()) not in ("/exit", "/quit"):
            if line:
                yield line


def _answer(client: Client, messages: list[dict[str, str]], options: dict[str, Any]) -> str:
    text = ""
    with suppress(KeyboardInterrupt), closing(client.stream(messages, **options)) as pieces:
        was_thinking = False
        for piece in pieces:
            if piece.reasoning:
                typer.secho(printable(piece.reasoning), dim=True, nl=False, err=True)
                was_thinking = True
            if piece.text:
                if was_thinking and not text:
                    typer.echo("\n", err=True)
                typer.echo(printable(piece.text), nl=False)
                text += piece.text
    typer.echo("\n")
    return text
