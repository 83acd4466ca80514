"""What keeps a model from being served wrongly: refusals by name, then a comparison with transformers' own pass."""

import logging
import math
from dataclasses import dataclass
from functools import partial

import torch
from PIL import Image
from torch import Tensor, nn

from shoal_kernels.backend import PAGE_TOKENS
from shoal_proto import shard_pb2 as pb
from shoal_proto.errors import StartupError
from shoal_proto.pictures import Processor
from shoal_shard.comparisons import lone_batch
from shoal_shard.fallback.attention import refusal
from shoal_shard.fallback.layers import layers_of
from shoal_shard.fallback.model import TransformersModel
from shoal_shard.fallback.modules import streamed
from shoal_shard.fallback.stored import StoredModules
from shoal_shard.fallback.vision import Run, on_device
from shoal_shard.stored import ModelFiles

log = logging.getLogger(__name__)

PROMPT_TOKENS, DECODED_TOKENS = 13, 5
COMPARED_TOKENS = 2 * DECODED_TOKENS
# Of the logits' error, relative to their spread. Rounding gives a tenth of this or less.
TOLERANCES = {torch.float32: 0.01, torch.float16: 0.05, torch.bfloat16: 0.2}
# transformers' own pass does not round activations to fp8.
FP8_ACTIVATION_TOLERANCE = 0.4
_STATEFUL_LAYERS = {"conv", "hybrid", "hybrid_sliding", "linear_attention", "mamba", "recurrent"}


def refuse_by_name(stored: StoredModules) -> None:
    """What shows without the weights. Attention refuses the options that it is passed."""
    model, config = stored.skeleton, stored.config.get_text_config()
    description, settings = stored.files.description, stored.files.settings
    max_length = description.max_length(settings.max_total_tokens)
    layers, kinds = layers_of(model), set(getattr(config, "layer_types", None) or ())
    if kinds & _STATEFUL_LAYERS or any(isinstance(each, nn.Conv1d) for each in layers.modules()):
        raise refusal("recurrent state")
    if getattr(config, "attn_logit_softcapping", None):
        raise refusal("soft-capping of attention scores")
    if any(name.endswith("sinks") for name, _ in layers.named_parameters()):
        raise refusal("attention sinks")
    if others := kinds - {"full_attention", "sliding_attention", "chunked_attention"}:
        raise refusal(f"layers of type {', '.join(sorted(others))}")
    if "chunked_attention" in kinds and max_length > (chunk := config.attention_chunk_size):
        raise StartupError(f"{refusal('chunked attention')} It has no effect with --max-total-tokens {chunk} or less.")
    # Llama 4 reads this position from transformers' cache, and so would take a row's place in its step for it.
    longest = max(max_length - 1, settings.max_batch_prefill_tokens or 0)
    if getattr(config, "attn_temperature_tuning", False) and longest >= config.floor_scale:
        raise StartupError(
            f"{refusal(f'an attention temperature that rises from token {config.floor_scale} on')} "
            "Lower --max-total-tokens and --max-batch-prefill-tokens."
        )
    if max_length > (short := description.default_context_tokens):
        raise StartupError(f"{refusal(f'another rotary scaling past {short} tokens')} Lower --max-total-tokens.")

    if not model.is_backend_compatible():
        complaint = f"transformers reports that {type(model).__name__} does not support other attention than its own"
        if settings.model_impl != "transformers":
            raise StartupError(f"{complaint}. To try it all the same, pass --model-impl transformers.")
        log.warning("%s. Trying it all the same.", complaint)


@dataclass(frozen=True)
class Trial:
    """A short sequence, with an image if the model takes them."""

    inputs: dict[str, Tensor]

    @classmethod
    def make(cls, files: ModelFiles, processor: Processor | None) -> "Trial":
        if processor:
            picture = Image.merge("RGB", [Image.linear_gradient("L").rotate(angle) for angle in (0, 90, 225)])
            words = " one, two, three, four, five, six, seven, eight"
            return cls(on_device(processor.inputs(picture, "See ", words, in_one_tile=True), files.device))
        length = min(PROMPT_TOKENS + DECODED_TOKENS, files.description.context_tokens)
        tokens = torch.randint(files.description.vocab_size, (1, length), generator=torch.Generator().manual_seed(0))
        return cls(on_device({"input_ids": tokens, "attention_mask": torch.ones_like(tokens)}, files.device))

    @torch.inference_mode()
    def own_logits(self, stored: StoredModules) -> Tensor:
        output = streamed(stored)(**self.inputs, use_cache=False, logits_to_keep=COMPARED_TOKENS)
        return output.logits[0, -COMPARED_TOKENS:]

    def run(self, model: TransformersModel, expected: Tensor | None, fp8_activations: bool) -> None:
        """Every rank must call this, before any step. One of them may bring what transformers computed."""
        tokens, images = self.inputs["input_ids"][0].tolist(), []
        model.forward(lone_batch(model.backend, tokens, range(1)), None, True)
        if not model.attention.page_shapes:
            raise refusal("attention of its own, outside transformers' attention interface")
        if model.vision:
            span = model.vision.processor.span(tokens)
            images = [pb.Image(start=span.start, end=span.stop, digest=b"trial")]
            model.vision.encode_whole(images[0], self.inputs)

        feed, prompt_length = partial(_feed, model, tokens, images), len(tokens) - DECODED_TOKENS
        stepwise = feed([range(prompt_length), *(range(at, at + 1) for at in range(prompt_length, len(tokens)))])
        at_once = feed([range(len(tokens))])
        if expected is None:
            return
        errors = (stepwise - expected).std(dim=1) / expected.std(dim=1)
        tolerance = FP8_ACTIVATION_TOLERANCE if fp8_activations else TOLERANCES[model.dtype]
        # A median, because rounding may send the odd token to another expert.
        for phase, error in zip(("prompt", "decoding"), errors.nan_to_num(math.inf).split(DECODED_TOKENS), strict=True):
            if error.median() > tolerance:
                raise StartupError(
                    f"Over shoal's attention, this model's logits differ from transformers' own by "
                    f"{float(error.median()):.0%} in {phase}. It does something that shoal cannot honour."
                )
        log.debug("The logits differ from transformers' own by %s.", errors.tolist())
        if not torch.equal(stepwise, at_once):
            log.warning("Some of this model's own operations round by the size of the batch, so its answers may too.")


def _feed(model: TransformersModel, tokens: list[int], images: list[pb.Image], steps: list[range]) -> Tensor:
    """The logits after the last few tokens."""
    device, pages, logits = model.backend.device, math.ceil(len(tokens) / PAGE_TOKENS), []
    cache = [torch.zeros((pages, *shape), dtype=model.dtype, device=device) for shape in model.attention.page_shapes]
    for positions in steps:
        model.runs = [Run(positions, images)]
        model.forward(lone_batch(model.backend, tokens, positions), cache, False)
        logits.append(model.logits(torch.arange(len(positions), device=device)[-COMPARED_TOKENS:]))
    model.runs = ()
    return torch.cat(logits)[-COMPARED_TOKENS:]
