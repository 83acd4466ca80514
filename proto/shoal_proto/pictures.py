"""From an image file to a model's inputs. The router counts their tokens, and a shard encodes them."""

import io
from collections.abc import Sequence
from typing import Any
from unittest.mock import patch

import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError

from shoal_proto.errors import InvalidRequestError, StartupError

FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP", "TIFF", "AVIF")
MAX_PIXELS = 1 << 26
# Processors scale the shorter side up, and the longer one with it.
MAX_ASPECT = 200


def open_picture(file: bytes) -> Image.Image:
    """As a viewer shows it: upright, and on white where it is transparent. Of an animation, the first frame."""
    try:
        picture = Image.open(io.BytesIO(file), formats=FORMATS)
        _check_size(*picture.size)
        upright = ImageOps.exif_transpose(picture)
        if upright.mode.startswith("I"):  # Converting would clip 16 bits to 8, not scale them.
            upright = Image.fromarray((np.asarray(upright) >> 8).astype(np.uint8))
        if not upright.has_transparency_data:
            return upright.convert("RGB")
        return Image.alpha_composite(Image.new("RGBA", upright.size, "white"), upright.convert("RGBA")).convert("RGB")
    except InvalidRequestError:
        raise
    except Image.DecompressionBombError as error:
        raise InvalidRequestError(f"has more than {MAX_PIXELS:,} pixels") from error
    except UnidentifiedImageError as error:
        raise InvalidRequestError(f"is in none of the formats {', '.join(FORMATS)}") from error
    except Exception as error:  # Each decoder has its own ways to fail.
        raise InvalidRequestError(f"is damaged: {error}") from error


def _check_size(width: int, height: int) -> None:
    if width * height > MAX_PIXELS:
        raise InvalidRequestError(f"has more than {MAX_PIXELS:,} pixels: it is {width} by {height}")
    if max(width, height) > MAX_ASPECT * min(width, height):
        raise InvalidRequestError(f"is more than {MAX_ASPECT} times as long as it is wide: it is {width} by {height}")


class Processor:
    """The model's own processor, for one picture at a time. It runs on Pillow and NumPy."""

    def __init__(self, folder: str, trust_remote_code: bool) -> None:
        from transformers import AutoImageProcessor, AutoProcessor, ProcessorMixin

        options: dict[str, Any] = {"trust_remote_code": trust_remote_code, "local_files_only": True}
        try:
            pictures = AutoImageProcessor.from_pretrained(folder, backend="pil", **options)
            # Many processors insist on a video processor, and each of those needs torchvision. None is ever used.
            with patch.object(ProcessorMixin, "check_argument_for_proper_class"):
                self._processor = AutoProcessor.from_pretrained(
                    folder, image_processor=pictures, video_processor="unused", **options
                )
            # What a chat template writes for an image, and the token that its features replace.
            self.placeholder = str(self._processor.image_token)
            self.token: int = self._processor.image_token_id
        except Exception as error:
            raise StartupError(f"Cannot load the image processor in {folder}: {error}") from error

    def inputs(
        self, picture: Image.Image, before: str = "", after: str = "", in_one_tile: bool = False
    ) -> dict[str, Any]:
        splits = in_one_tile and hasattr(self._processor.image_processor, "do_image_splitting")
        options = {"do_image_splitting": False} if splits else {}
        return dict(self._process(picture, before + self.placeholder + after, return_tensors="np", **options))

    def expansion(self, picture: Image.Image) -> tuple[str, list[int]]:
        """The text that takes the placeholder's place, and its tokens."""
        result = self._process(picture, self.placeholder, return_text_replacement_offsets=True)
        return result["text_replacement_offsets"][0][0]["replacement"], result["input_ids"][0]

    def span(self, tokens: Sequence[int]) -> slice:
        """From the first token that features replace to the last."""
        places = [place for place, token in enumerate(tokens) if token == self.token]
        return slice(places[0], places[-1] + 1)

    def _process(self, picture: Image.Image, text: str, **options: Any) -> Any:
        return self._processor(images=[[picture]], text=[text], add_special_tokens=False, **options)
