"""What a host must show to join the others: that it knows their secret, and that it would compute what they do."""

import hashlib
import hmac
import logging
import os
from dataclasses import dataclass, field
from importlib.metadata import distributions
from importlib.util import find_spec
from pathlib import Path

import msgspec

from shoal_launcher.checkpoint import all_weight_files
from shoal_launcher.flags import flag_name
from shoal_proto.errors import StartupError
from shoal_proto.fingerprint import digest
from shoal_proto.launch import Meeting
from shoal_proto.pooling import ENCODER_CONFIG_PATTERN
from shoal_proto.settings import SECRET_VARIABLE, Settings

log = logging.getLogger(__name__)

# Whoever overhears a proof can try secrets against it at leisure.
_MIN_SECRET_BYTES = 16
# Settings that may differ: a host's own business, and paths, whose files are compared instead. A new one must agree.
_OWN_SETTINGS = """
    node_rank master_addr node_secret_file hostname port grpc_port api_key cors_allow_origin served_model_name
    model_id revision draft_model huggingface_hub_cache weights_cache_override chat_template tokenizer_config_path
    shard_uds_path device cuda_memory_fraction graceful_termination_timeout log_level json_output otlp_endpoint
    otlp_service_name
"""
_LIBRARIES = "shoal", "torch", "transformers", "numba", "triton", "llguidance"
_PACKAGES = "shoal_kernels", "shoal_launcher", "shoal_proto", "shoal_shard"
# What a shard reads of a model, apart from its weights and its code.
_CONFIGS = "config.json", "*processor_config.json", "modules.json", ENCODER_CONFIG_PATTERN
# From each file. That is all of 4 MiB, and a few from every matrix of a weight file.
_NUM_SAMPLES = 1024


@dataclass(frozen=True)
class Credentials:
    secret: bytes = field(repr=False)
    identity: dict[str, str]

    def sign(self, purpose: str, nonce: str) -> str:
        return hmac.new(self.secret, f"{purpose} {nonce}".encode(), "sha256").hexdigest()

    def is_signed(self, purpose: str, nonce: str, proof: str) -> bool:
        return hmac.compare_digest(self.sign(purpose, nonce).encode(), proof.encode())

    def meeting(self, epoch: str, addresses: list[str]) -> Meeting:
        return Meeting(epoch, addresses, token=self.sign("shards", epoch))


def read_secret(settings: Settings) -> bytes:
    if settings.node_secret_file is None:
        secret = os.fsencode(os.environ.get(SECRET_VARIABLE, ""))
    else:
        try:
            secret = Path(settings.node_secret_file).expanduser().read_bytes().removeprefix(b"\xef\xbb\xbf")
        except OSError as error:
            # Without the name, in case the secret itself was given.
            raise StartupError(f"Cannot read the --node-secret-file: {error.strerror}.") from None
    if len(secret := secret.strip()) < _MIN_SECRET_BYTES:
        raise StartupError(
            f"Several hosts need a shared secret of {_MIN_SECRET_BYTES} characters or more, in {SECRET_VARIABLE} or "
            "in a --node-secret-file. `openssl rand -hex 32` makes one."
        )
    return secret


def describe_host(settings: Settings, model_folder: Path, draft_folder: Path | None) -> dict[str, str]:
    """All that must be the same on every host, apart from the processor, which only a shard knows."""
    log.info("Reading samples of the model's files, to compare with the other hosts.")
    shared = {
        name: value for name, value in msgspec.structs.asdict(settings).items() if name not in _OWN_SETTINGS.split()
    }
    identity = {flag_name(name): str(value) for name, value in shared.items()}
    identity |= {name: found.version for name in _LIBRARIES for found in list(distributions(name=name))[:1]}
    # Installs from two commits can have one version.
    identity["shoal's code"] = _checksum([source for package in _PACKAGES for source in _sources(package)])
    for name, folder in (("the model", model_folder), ("the draft model", draft_folder)):
        if folder:
            patterns = [*_CONFIGS, *(["*.py"] if settings.trust_remote_code else [])]
            configs = [file for pattern in patterns for file in sorted(folder.glob(pattern))]
            weights = [] if settings.load_format == "dummy" else [folder / file for file in all_weight_files(folder)]
            identity |= {f"{name}'s config": _checksum(configs), f"{name}'s weights": _checksum(weights)}
    return identity


def _sources(package: str) -> list[Path]:
    spec = find_spec(package)
    folders = spec and spec.submodule_search_locations
    return [source for folder in folders or () for source in sorted(Path(folder).rglob("*.py"))]


def _checksum(files: list[Path]) -> str:
    digests = "".join(digest(file, _NUM_SAMPLES) for file in files)
    return f"checksum {hashlib.sha256(digests.encode()).hexdigest()[:16]}"
