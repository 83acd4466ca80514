"""A reply as a row of blocks, each of reasoning, of text or of one tool call: the form of Responses and Anthropic."""

from abc import abstractmethod
from dataclasses import dataclass, field
from typing import Literal

from msgspec import Struct

from shoal_router.api.reply import Body, Reply
from shoal_router.request import Event, Finish, ToolDelta

Kind = Literal["reasoning", "text", "call"]


class Block(Struct):
    kind: Kind
    index: int
    # The first piece of a call, which has its id and name.
    call: ToolDelta | None
    pieces: list[str]

    @property
    def text(self) -> str:
        return "".join(self.pieces)


@dataclass
class BlockReply(Reply[Body]):
    """Blocks are streamed one at a time: each is started, added to, and stopped before the next starts."""

    blocks: list[Block] = field(default_factory=list)
    finish: Finish | None = None
    stop_string: str | None = None

    @property
    @abstractmethod
    def hides_reasoning(self) -> bool: ...

    @abstractmethod
    def block_start(self, block: Block) -> bytes: ...

    @abstractmethod
    def block_delta(self, block: Block, piece: str) -> bytes: ...

    @abstractmethod
    def block_stop(self, block: Block) -> bytes: ...

    @abstractmethod
    def so_far(self) -> object:
        """The reply's JSON, with the blocks that it has by now."""

    def whole(self, results: list[Event]) -> object:
        self.chunks(results[0])
        return self.so_far()

    def chunks(self, event: Event) -> bytes:
        self.finish, self.stop_string = event.finish, event.stop_string
        data = self._add("reasoning", event.reasoning) if event.reasoning and not self.hides_reasoning else b""
        if event.text:
            data += self._add("text", event.text)
        for delta in event.tool_calls:
            data += self._add("call", delta.arguments, None if delta.name is None else delta)
        if event.finish:
            # Clients take for granted that there is a block.
            data += b"" if self.blocks else self._add("text", "")
            data += self.block_stop(self.blocks[-1])
        return data

    def _add(self, kind: Kind, piece: str, new_call: ToolDelta | None = None) -> bytes:
        data = b""
        if new_call or not self.blocks or self.blocks[-1].kind != kind:
            previous = self.blocks[-1:]
            self.blocks.append(Block(kind, len(self.blocks), new_call, []))
            data = b"".join(map(self.block_stop, previous)) + self.block_start(self.blocks[-1])
        if not piece:
            return data
        self.blocks[-1].pieces.append(piece)
        return data + self.block_delta(self.blocks[-1], piece)
