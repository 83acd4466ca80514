"""Loads and checks images, and finds their places in a prompt."""

import asyncio
import base64
import hashlib
import re
from collections import OrderedDict
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import TypeVar
from urllib.parse import unquote

from shoal_proto import shard_pb2 as pb
from shoal_proto.errors import ContextLengthError, InvalidRequestError
from shoal_proto.launch import Launch
from shoal_proto.model import ModelDescription
from shoal_proto.pictures import Processor, open_picture
from shoal_proto.sizes import size_text
from shoal_router.images.fetch import fetch

T = TypeVar("T")
MAX_IMAGES = 128
# Of all of a request's files together.
MAX_BYTES = 64 << 20
# A chat sends its earlier images again with every turn.
KEPT_EXPANSIONS = 1024
_DATA_URL = re.compile(r"\s*data:[^,]{0,200};base64,", re.IGNORECASE)
_WEB_URL = re.compile(r"\s*https?://", re.IGNORECASE)


@dataclass(frozen=True)
class Expansion:
    text: str
    num_tokens: int
    # The tokens that features replace: their number, and the distance from the first to just past the last.
    num_replaced: int
    span: int


@dataclass(frozen=True)
class LoadedImage:
    file: bytes
    digest: bytes
    expansion: Expansion


class Images:
    def __init__(self, launch: Launch, model: ModelDescription) -> None:
        settings = launch.settings
        self._processor = Processor(launch.model_folder, settings.trust_remote_code)
        self._fetches = settings.fetch_images
        self._max_tokens = settings.max_input_tokens or model.max_length(settings.max_total_tokens)
        # One, so that only one picture is ever unpacked in memory.
        self._worker = ThreadPoolExecutor(1, "images")
        self._expansions: OrderedDict[bytes, Expansion] = OrderedDict()

    async def load(self, urls: Sequence[str], salt: str | None = None) -> list[LoadedImage]:
        """Requests share what is cached of an image only if they have the same `salt`."""
        if len(urls) > MAX_IMAGES:
            raise InvalidRequestError(f"`messages` may have {MAX_IMAGES} images, but has {len(urls)}.", "messages")
        images: list[LoadedImage] = []
        for number, url in enumerate(urls, 1):
            try:
                file = await self._read(url, MAX_BYTES - sum(len(image.file) for image in images))
                images.append(await self._off_the_loop(self._examine, file, salt))
            except InvalidRequestError as error:
                raise InvalidRequestError(f"Image {number} in `messages` {error}.", "messages") from error
            if (tokens := sum(image.expansion.num_tokens for image in images)) > self._max_tokens:
                complaint = f"must have at most {self._max_tokens} tokens, but its first {number} images have {tokens}"
                raise ContextLengthError(f"`messages` {complaint}.", "messages")
        return images

    def expand(self, text: str, images: Sequence[LoadedImage]) -> str:
        """`text` is what the chat template made, with one placeholder for each image."""
        first, *parts = text.split(self._processor.placeholder)
        if len(parts) != len(images):
            raise self._misplaced()
        return first + "".join(image.expansion.text + part for image, part in zip(images, parts, strict=True))

    def place(self, tokens: Sequence[int], images: Sequence[LoadedImage]) -> list[pb.Image]:
        places = [place for place, token in enumerate(tokens) if token == self._processor.token]
        if len(places) != sum(image.expansion.num_replaced for image in images):
            raise self._misplaced()
        placed, first = [], 0
        for image in images:
            start, end = places[first], places[first + image.expansion.num_replaced - 1] + 1
            if end - start != image.expansion.span:
                raise self._misplaced()
            placed.append(pb.Image(start=start, end=end, digest=image.digest, file=image.file))
            first += image.expansion.num_replaced
        return placed

    async def _read(self, url: str, room_bytes: int) -> bytes:
        if header := _DATA_URL.match(url):
            file = await self._off_the_loop(_decode, url, header.end())
        elif not _WEB_URL.match(url):
            raise InvalidRequestError("must have a URL that starts with data:image/png;base64, or the like")
        elif self._fetches:
            file = await fetch(url.strip(), room_bytes)
        else:
            raise InvalidRequestError("must be a data URL, since the server was started without --fetch-images")
        if len(file) > room_bytes:
            raise InvalidRequestError(f"takes the request's images past {size_text(MAX_BYTES)}")
        return file

    def _examine(self, file: bytes, salt: str | None) -> LoadedImage:
        digest = hashlib.sha256(hashlib.sha256(file).digest() + repr(salt).encode()).digest()
        self._expansions[digest] = expansion = self._expansions.pop(digest, None) or self._expansion_of(file)
        if len(self._expansions) > KEPT_EXPANSIONS:
            self._expansions.popitem(last=False)
        return LoadedImage(file, digest, expansion)

    def _expansion_of(self, file: bytes) -> Expansion:
        picture = open_picture(file)
        try:
            text, tokens = self._processor.expansion(picture)
            span = self._processor.span(tokens)
        except Exception as error:  # The processor is the model's code, and can fail in any way.
            raise InvalidRequestError(f"is one that the model's processor fails on: {error}") from error
        return Expansion(text, len(tokens), tokens.count(self._processor.token), span.stop - span.start)

    async def _off_the_loop(self, function: Callable[..., T], *arguments: object) -> T:
        return await asyncio.get_running_loop().run_in_executor(self._worker, function, *arguments)

    def _misplaced(self) -> InvalidRequestError:
        return InvalidRequestError(
            f"The chat template must write {self._processor.placeholder} once for each image in `messages`, and it "
            "did not. It may take images only from the user.",
            "messages",
        )


def _decode(url: str, start: int) -> bytes:
    """Base64 as programs write it: in lines or not, in either alphabet, and with or without its padding."""
    try:
        text = "".join(unquote(url[start:]).split()).rstrip("=").replace("-", "+").replace("_", "/")
        return base64.b64decode(text + "=" * (-len(text) % 4), validate=True)
    except ValueError as error:
        raise InvalidRequestError("has a data URL that is not valid base64") from error
