"""The `launcher` command."""

import logging
import os
import platform
import signal
import sys
from collections.abc import Callable
from importlib.metadata import version
from pathlib import Path

import msgspec
import typer

from shoal_launcher.banner import banner
from shoal_launcher.children import check_kernel_cache
from shoal_launcher.download import resolve_draft_model, resolve_model
from shoal_launcher.invocation import Invocation, launcher_command
from shoal_launcher.nodes.credentials import Credentials, describe_host, read_secret
from shoal_launcher.nodes.leader import Leader
from shoal_launcher.nodes.worker import Worker
from shoal_launcher.supervisor import Supervisor
from shoal_proto import host
from shoal_proto.errors import ShoalError
from shoal_proto.model import describe_model
from shoal_proto.process import configure_logging
from shoal_proto.settings import SECRETS, Settings

log = logging.getLogger(__name__)

_PACKAGES = ("shoal", "torch", "transformers", "huggingface_hub", "numba")


def main() -> None:
    # TGI's name for the Hub's token.
    if "HF_API_TOKEN" in os.environ:
        os.environ.setdefault("HF_TOKEN", os.environ["HF_API_TOKEN"])
    launcher_command(launch, os.environ, Path(sys.argv[0]).name)()


def launch(invocation: Invocation) -> None:
    """Serve a language model over HTTP and gRPC, from one or more shard processes."""
    settings = invocation.settings
    configure_logging("launcher", settings)
    _log_invocation(invocation)
    try:
        # Unwinding lets a download or a conversion remove its partial files.
        _on_stop_signal(lambda: sys.exit("Stopped before the model was whole." if invocation.download_only else 0))
        secret = None
        # Before a download that may take an hour.
        if not invocation.download_only:
            secret = read_secret(settings) if settings.num_nodes > 1 else None
            host.listen_for_http(settings).close()
            check_kernel_cache(settings)
        model_folder = resolve_model(settings)
        draft_folder = resolve_draft_model(settings, model_folder)
        if invocation.download_only:
            typer.echo(model_folder)
        else:
            _log_generation_defaults(settings, model_folder)
            _run(settings, model_folder, draft_folder, secret)
    except ShoalError as error:
        if settings.json_output:
            log.error("%s", error)
        else:
            typer.echo(f"Error: {error}", err=True)
        raise typer.Exit(1) from error


def _run(settings: Settings, model_folder: Path, draft_folder: Path | None, secret: bytes | None) -> None:
    served = settings, model_folder, draft_folder
    if not secret:
        return _serve(Supervisor(*served), settings, model_folder)
    credentials = Credentials(secret, describe_host(*served))
    if settings.node_rank == 0:
        return _serve(Leader(*served, credentials), settings, model_folder)
    worker = Worker(*served, credentials)
    _on_stop_signal(worker.request_stop)
    with worker:
        return worker.run()


def _serve(supervisor: Supervisor, settings: Settings, model_folder: Path) -> None:
    _on_stop_signal(supervisor.request_stop)
    with supervisor:
        if ready := supervisor.wait_until_ready():
            typer.echo(banner(settings, model_folder, ready))
            supervisor.wait_for_stop_request()
            log.info("Stopping once running requests finish. A second Ctrl-C stops at once.")
            supervisor.drain()


def _log_invocation(invocation: Invocation) -> None:
    if invocation.variables:
        log.info("Taking settings from the environment: %s.", ", ".join(invocation.variables))
    for warning in invocation.warnings:
        log.warning("%s", warning)
    if invocation.logs_environment:
        packages = ", ".join(f"{name} {version(name)}" for name in _PACKAGES)
        log.info("Python %s on %s, with %s.", platform.python_version(), platform.platform(), packages)
        settings = msgspec.structs.asdict(invocation.settings)
        log.info("Settings: %s", settings | {name: "(hidden)" for name in SECRETS if settings[name]})


def _log_generation_defaults(settings: Settings, model_folder: Path) -> None:
    model = describe_model(model_folder, fill_gaps=False)
    if not settings.generation_defaults or model.task != "generate":
        return
    if names := ", ".join(model.unsupported_generation_options):
        log.warning("Ignoring %s in generation_config.json: shoal has no such decoding option.", names)
    lists = {"stop_strings": list(model.stop_strings), "suppress_tokens": sorted(model.suppressed_tokens)}
    if defaults := model.generation_defaults | {name: values for name, values in lists.items() if values}:
        log.info(
            "Defaults from generation_config.json, outside TGI's routes: %s. --no-generation-defaults turns them off.",
            ", ".join(f"{name} {value}" for name, value in defaults.items()),
        )


def _on_stop_signal(action: Callable[[], None]) -> None:
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda *_: action())
