"""The router process, which the launcher starts as `python -m shoal_router LAUNCH_JSON`."""

import os
import sys

import uvloop

from shoal_proto import host
from shoal_proto.launch import Launch
from shoal_proto.process import run_child


def main(launch: Launch) -> None:
    # transformers imports torch whenever it can, which costs seconds and 240 MB. None here is Python's own way to say
    # that a module is absent, and transformers' advice to install it is of no use to anyone.
    sys.modules["torch"] = None  # type: ignore[assignment]
    os.environ["TRANSFORMERS_NO_ADVISORY_WARNINGS"] = "1"
    # The tokenizer's thread pool would spin on the kernels' cores.
    os.environ["TOKENIZERS_PARALLELISM"] = "false"
    from shoal_router.server import serve

    host.allow_many_connections()
    uvloop.run(serve(launch))


if __name__ == "__main__":
    run_child("router", main)
