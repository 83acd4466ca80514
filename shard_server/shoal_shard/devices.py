"""Which device each shard runs on, and whether this machine can drive it."""

import importlib.util
import os
import shutil
import sysconfig
from dataclasses import dataclass
from pathlib import Path

import torch

from shoal_proto.errors import StartupError
from shoal_proto.fingerprint import get_precision_overrides
from shoal_proto.settings import Settings

MIN_CAPABILITY = 8, 0
MIN_FP8_CAPABILITY = 8, 9
DEVICE_FILES = Path("/dev")


@dataclass(frozen=True)
class Devices:
    """Those of this host's shards, and this shard's index among them."""

    of_host: list[torch.device]
    index: int

    @property
    def own(self) -> torch.device:
        return self.of_host[self.index]

    @property
    def num_sharing(self) -> int:
        return self.of_host.count(self.own)

    @property
    def are_own_gpus(self) -> bool:
        return self.own.type == "cuda" and len(set(self.of_host)) == len(self.of_host)


def choose_devices(settings: Settings) -> list[torch.device]:
    """One for each shard of this host. A GPU that cannot be used is an error, and never a reason to take the CPU."""
    wanted, count = settings.device, len(settings.local_ranks)
    if wanted == "auto":
        wanted = "cuda" if settings.backend == "cuda" or (settings.backend != "cpu" and _has_gpu()) else "cpu"
    if wanted == "cpu":
        return [torch.device("cpu")] * count
    if settings.backend == "cpu":
        raise StartupError(f"--backend cpu cannot run on --device {wanted}. Leave out one of the two.")

    num_gpus = _count_gpus()
    if wanted == "cuda":
        if count > num_gpus:
            shared = ",".join(f"cuda:{rank % num_gpus}" for rank in range(count))
            raise StartupError(
                f"This host runs {count} shards, but the number of visible GPUs is {num_gpus}. Use fewer shards, "
                f"or let them share, which is slow: --device {shared}"
            )
        return [torch.device("cuda", rank) for rank in range(count)]
    indices = [int(name.removeprefix("cuda:")) for name in wanted.split(",")]
    if len(indices) != count:
        raise StartupError(f"--device {wanted} must name one GPU for each shard, but this host runs {count}.")
    if max(indices) >= num_gpus:
        raise StartupError(f"--device names cuda:{max(indices)}, but the last visible GPU is cuda:{num_gpus - 1}.")
    return [torch.device("cuda", index) for index in indices]


def require_triton(device: torch.device, dtype: torch.dtype) -> None:
    """Refuses, with the remedy, whatever would keep the `cuda` back end's kernels from running."""
    if lack := _lack_for_triton(device, dtype):
        raise StartupError(f"{lack} Or use --backend reference, which is much slower.")


def check_fp8_support(settings: Settings, backend_name: str, device: torch.device) -> None:
    """Refuses the fp8 settings that the back end cannot run on `device`."""
    if backend_name == "cpu" and settings.activation_dtype == "fp8":
        raise StartupError(
            "--activation-dtype fp8 needs a GPU with fp8 tensor cores, and the cpu back end does not support it. "
            "Omit it, and use --quantize int8 for 8-bit weights. Or use --backend reference, which is much slower."
        )
    flags = " and ".join(f"--{name.replace('_', '-')} fp8" for name in get_precision_overrides(settings))
    if flags and backend_name == device.type == "cuda":
        major, minor = torch.cuda.get_device_capability(device)
        if (major, minor) < MIN_FP8_CAPABILITY:
            raise StartupError(
                f"{device} ({torch.cuda.get_device_name(device)}) has compute capability {major}.{minor}, and fp8 "
                f"needs 8.9 (Ada) or newer. Omit {flags}, or choose another GPU with --device."
            )


def _lack_for_triton(device: torch.device, dtype: torch.dtype) -> str | None:
    if not importlib.util.find_spec("triton"):
        return "The cuda back end needs Triton, which comes with the CUDA build of torch on Linux. Install that."
    from triton import knobs

    if device.type == "cpu":
        if knobs.runtime.interpret and dtype != torch.bfloat16:
            return None
        return (
            "On --device cpu, the cuda back end runs only in Triton's interpreter, as a test of its code. "
            "Set TRITON_INTERPRET=1, with --dtype float16 or float32."
        )
    if knobs.runtime.interpret:
        return "TRITON_INTERPRET is set, so no kernel would run on the GPU. Unset it."
    if (capability := torch.cuda.get_device_capability(device)) < MIN_CAPABILITY:
        return (
            f"{device} is a {torch.cuda.get_device_name(device)}, of compute capability {capability[0]}.{capability[1]}"
            ". The cuda back end needs 8.0 (Ampere) or newer. Choose another card with --device."
        )
    if not any(map(shutil.which, [os.environ["CC"]] if "CC" in os.environ else ["gcc", "clang"])):
        return "Triton needs a C compiler, and none was found. Install one (apt install gcc), or name it in CC."
    # Where Triton looks, which is not the default scheme of Debian's own Python.
    if not Path(sysconfig.get_path("include", "posix_prefix"), "Python.h").exists():
        return "Triton needs Python's headers, and Python.h is missing. Install them (apt install python3-dev)."
    return None


def _has_gpu() -> bool:
    if os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1"):
        return False
    # The driver's files show a card that torch cannot see, as with a CPU build or an old driver.
    return any(DEVICE_FILES.glob("nvidia[0-9]*")) or torch.cuda.is_available()


def _count_gpus() -> int:
    if not torch.version.cuda:
        raise StartupError(
            f"torch {torch.__version__} was built without CUDA, so it cannot use a GPU. "
            "Install the CUDA build of torch, or pass --device cpu."
        )
    try:
        torch.cuda.init()
    except RuntimeError as error:
        raise StartupError(
            f"CUDA cannot start: {error}\nThis torch needs a GPU whose driver supports CUDA {torch.version.cuda}. "
            "Update the driver, install a torch built for the CUDA version that nvidia-smi shows, or pass --device cpu."
        ) from error
    return torch.cuda.device_count()
