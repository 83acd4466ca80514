"""The flags of text-generation-inference's launcher that are not shoal's settings: renamed, ignored or refused."""

from collections.abc import Mapping
from pathlib import Path

import msgspec
import typer

from shoal_launcher.flags import Flag, Word, Words, parse
from shoal_proto.settings import Count

PROGRAM = "text-generation-launcher"
SHORT_FLAGS = {"port": "-p", "graceful_termination_timeout": "-g"}
RENAMED = {"num_shard": "num_shards", "max_input_length": "max_input_tokens"}

_IGNORED_FOR = {
    "prompts join the running batch at every step": "waiting_served_ratio max_waiting_tokens",
    "/metrics is on the HTTP port": "prometheus_port",
    "prompt logprobs are always there for requests that ask": "enable_prefill_logprobs",
    "requests for a watermark are refused": "watermark_gamma watermark_delta",
    "--backend chooses the kernels": "disable_custom_kernels attention",
    "shoal sends no usage statistics": "usage_stats",
    "shoal opens no tunnel": "ngrok_authtoken ngrok_edge",
}
IGNORED = {name: reason for reason, names in _IGNORED_FOR.items() for name in names.split()}
REFUSED = {
    "lora_adapters": "shoal does not load adapters. Merge one into its model, and serve that.",
    "ngrok": "shoal opens no tunnel. Run ngrok beside it, and set --api-key.",
}
_SWITCHES = {"enable_prefill_logprobs", "disable_custom_kernels", "ngrok"}

FLAGS = [
    Flag(name, metavar=None if name in _SWITCHES else "TEXT", is_hidden=True)
    for name in ("sharded", *RENAMED, *IGNORED, *REFUSED)
]
DEVICE_FILES = Path("/dev")


class _Sharding(msgspec.Struct):
    sharded: bool | None = None
    num_shards: Count | None = None
    num_nodes: Count = 1


def renamed(words: Words) -> Words:
    for old, new in RENAMED.items():
        if old in words and new in words:
            raise typer.BadParameter(
                f"It means the same as {words[new].source}. Give one.", param_hint=words[old].source
            )
    return {RENAMED.get(name, name): word for name, word in words.items()}


def screen(words: Words) -> list[str]:
    """Refuses what shoal cannot honour, and gives a line for the log about each thing that it ignores."""
    given = {name: word for name, word in words.items() if not (name in _SWITCHES and _is_off(word))}
    for name in given.keys() & REFUSED:
        raise typer.BadParameter(REFUSED[name], param_hint=given[name].source)
    notes = [f"Ignoring {word.source}: {IGNORED[name]}." for name, word in given.items() if name in IGNORED]
    if (sizes := given.get("cuda_graphs")) and sizes.value != "0":
        notes.append(f"Ignoring {sizes.source}: shoal chooses the sizes of its graphs.")
    return notes


def shard_count(words: Words, environment: Mapping[str, str], program: str) -> Words:
    """One shard on each host unless told otherwise, or under TGI's name, one for each visible GPU, as TGI takes."""
    asked = parse(_Sharding, words)
    count = asked.num_shards or asked.num_nodes
    may_use_gpus = "device" not in words or words["device"].value in ("auto", "cuda")
    if not asked.num_shards and may_use_gpus and (program == PROGRAM if asked.sharded is None else asked.sharded):
        count *= max(1, _count_gpus(environment))
    if asked.sharded and count < 2:
        raise typer.BadParameter("It needs two or more shards. Set --num-shard.", param_hint=words["sharded"].source)
    return {"num_shards": Word(str(count), "--num-shards")}


def _is_off(word: Word) -> bool:
    return str(word.value).lower() in ("false", "0")


def _count_gpus(environment: Mapping[str, str]) -> int:
    listed = environment.get("CUDA_VISIBLE_DEVICES", environment.get("NVIDIA_VISIBLE_DEVICES", ""))
    if listed in ("all", "void"):
        return len(list(DEVICE_FILES.glob("nvidia[0-9]*")))
    return len([device for device in listed.split(",") if device.strip()])
