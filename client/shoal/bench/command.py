"""The command line of `shoal bench`, and its table."""

import json
from pathlib import Path
from typing import Annotated

import typer

from shoal._flags import DEFAULT_URL, ApiKey, printable
from shoal.bench.target import Target
from shoal.bench.workloads import LONGEST_PASSAGE_WORDS, WORKLOADS, Load, default_corpus, measure, user

_ROW = "{workload:9}{users:>5}{score:>10} {unit:16}{first_token_p50_ms:>17}{gap_p99_ms:>13}{seconds:>9}"
_HEADINGS = {"first_token_p50_ms": "first token, ms", "gap_p99_ms": "p99 gap, ms", "unit": ""}


def bench(
    url: Annotated[str, typer.Option(metavar="URL", help="Any OpenAI-compatible server.")] = DEFAULT_URL,
    api_key: ApiKey = None,
    model: Annotated[str | None, typer.Option(metavar="NAME", help="Default: the first that it lists.")] = None,
    only: Annotated[str, typer.Option(metavar="NAMES", help="The workloads to run.")] = ",".join(WORKLOADS),
    seed: Annotated[int, typer.Option(metavar="N", help="Picks the prompts.")] = 0,
    corpus: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Text to draw passages from. Default: Python's own manual.")
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print a line of JSON for each workload.")] = False,
) -> None:
    """Load a server with the standard workloads, and print a table.

    Give each run against one server a new --seed: a repeated prompt is a cache hit.
    """
    names = [name.strip() for name in only.split(",")]
    if unknown := set(names) - WORKLOADS.keys():
        raise typer.BadParameter(f"{min(unknown)!r}. The workloads are {', '.join(WORKLOADS)}.", param_hint="--only")
    text = _read_corpus(corpus) if corpus else default_corpus()
    target = Target(url, api_key, model)
    load = Load(target, text, seed)
    load.chat([user("Say hello.")], 8, 0.7)
    if not as_json:
        typer.echo(printable(target.model))
        typer.echo(_ROW.format(workload="workload", users="users", score="score", seconds="seconds", **_HEADINGS))
    for name in names:
        row = measure(load, name)
        typer.echo(json.dumps(row) if as_json else _ROW.format(users=WORKLOADS[name][0], **row))


def _read_corpus(path: Path) -> str:
    try:
        text = path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError:
        raise typer.BadParameter(f"{path} is not UTF-8 text.", param_hint="--corpus") from None
    if len(text.split()) <= LONGEST_PASSAGE_WORDS:
        raise typer.BadParameter(f"{path} must have more than {LONGEST_PASSAGE_WORDS:,} words.", param_hint="--corpus")
    return text
