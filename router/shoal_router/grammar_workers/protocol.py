"""The messages between the router, the fork server and the grammar workers. All are JSON.

Each worker has its own socket. For each job it reads a line with `Limits` and a line with a `Job`, and sends `STARTED`,
a `RESULT_HEADER` and a `Result`. It exits as soon as the router closes the socket.
"""

import struct
from typing import Any, TypeAlias

import msgspec
from msgspec import Struct
from tokenizers import AddedToken

from shoal_proto.shard_pb2 import Vocabulary
from shoal_router.request import Dialect
from shoal_router.scheduling.sequence import GrammarCost
from shoal_router.tools.formats import CallFormat, Tags
from shoal_router.tools.layout import Layout
from shoal_router.tools.markup import Markup

STARTED = b"s"
# The length of the result, and whether the worker can take another job.
RESULT_HEADER = struct.Struct("Q?")


class Limits(Struct, frozen=True):
    cpu_s: float
    memory_bytes: int


# A compilation within these limits is fast. It never waits for a slow one, in the router or on a shard.
FAST_LIMITS = Limits(cpu_s=0.2, memory_bytes=64 << 20)
# 512 tools with 12 parameters each take about 3 s and 100 MiB, and three times as long if one must be loosened.
MAX_LIMITS = Limits(cpu_s=10, memory_bytes=512 << 20)


class Job(Struct, frozen=True):
    layout: Layout
    dialect: Dialect


class CompiledGrammar(Struct, frozen=True, tag=True):
    text: str
    cost: GrammarCost
    # The layout that the grammar enforces, or None if that is the job's.
    layout: Layout | None


class Refusal(Struct, frozen=True, tag=True):
    """An InvalidRequestError."""

    message: str
    field: str | None
    is_tool_error: bool


class LimitExceeded(Struct, frozen=True, tag=True):
    # Completes the sentence "Compiling its grammar ...".
    reason: str


class InternalError(Struct, frozen=True, tag=True):
    # Without the exception's message, which could quote the request.
    traceback: str


Result: TypeAlias = CompiledGrammar | Refusal | LimitExceeded | InternalError


class _MarkupAttributes(Struct, forbid_unknown_fields=True):
    calls: CallFormat
    thinking: Tags | None
    answer: Tags | None
    added_tokens: dict[int, AddedToken]
    ids: dict[str, int]


def encode_model(vocabulary: Vocabulary, markup: Markup) -> bytes:
    """The fork server's stdin: a line with the markup, and then the vocabulary."""
    return msgspec.json.encode(vars(markup), enc_hook=AddedToken.__getstate__) + b"\n" + vocabulary.SerializeToString()


def decode_model(data: bytes) -> tuple[Vocabulary, Markup]:
    line, _, vocabulary = data.partition(b"\n")
    attributes = msgspec.json.decode(line, type=_MarkupAttributes, dec_hook=lambda _, state: AddedToken(**state))
    # Not through its constructor, since the chat template changes it after that.
    markup = Markup.__new__(Markup)
    vars(markup).update(msgspec.structs.asdict(attributes))
    return Vocabulary.FromString(vocabulary), markup


def encode_message(message: Limits | Job | Result) -> bytes:
    """Equal messages give equal bytes. A layout's markup is written as null, since both ends have it."""
    return msgspec.json.encode(message, enc_hook=lambda markup: None) + b"\n"


def decode_message(data: bytes, message_type: Any, markup: Markup) -> Any:
    return msgspec.json.decode(data, type=message_type, dec_hook=lambda *_: markup)
