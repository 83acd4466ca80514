"""Finds the fastest way to run a model that gives transformers' own results, and the same bits in any batch."""

import logging
import random
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from shoal_proto.errors import StartupError
from shoal_shard.fallback.stored import explained
from shoal_shard.pooling.classifying import Classifier
from shoal_shard.pooling.embedding import Embedder
from shoal_shard.pooling.packing import UnpackableError
from shoal_shard.pooling.runner import Forward, RejectedError
from shoal_shard.pooling.text import Body, Text

log = logging.getLogger(__name__)
Head = Embedder | Classifier
# Of an error's length to the result's, by the size of the narrowest numbers. A wrong layer or position gives far more.
TOLERANCES = {4: 2e-3, 2: 0.1, 1: 0.3}
TRIAL_LENGTHS = 9, 3, 70


@dataclass(frozen=True)
class Trial:
    # Each is compared with itself alone, and the last with transformers.
    texts: list[Text]
    states: Tensor
    result: Tensor
    tolerance: float

    def agrees(self, ours: Tensor, theirs: Tensor) -> bool:
        # A lone logit may well be near zero.
        return bool((ours - theirs).norm() <= self.tolerance * theirs.norm().clamp(min=1))


def made_up_text(config: Any, length: int) -> Text:
    """Like a pair: it has two token types, and ends with the token that some heads look for."""
    tokens = random.Random(length).choices(range(config.vocab_size), k=length)
    if isinstance(end := getattr(config, "eos_token_id", None), int) and end < config.vocab_size:
        tokens[-1] = end
    is_typed = getattr(config, "type_vocab_size", 0) > 1
    return Text(tokens, [int(2 * place > length) for place in range(length)] if is_typed else [])


@torch.inference_mode()
def prepare_trial(own: Head, max_tokens: int, dtype: torch.dtype) -> Trial:
    """`own` is on transformers' code alone."""
    texts = [made_up_text(own.base.config.get_text_config(), min(length, max_tokens)) for length in TRIAL_LENGTHS]
    seen = []
    with (
        explained("transformers cannot run this model"),
        own.base.register_forward_hook(lambda module, inputs, output: seen.append(output[0][0])),
    ):
        result = own.alone(texts[-1])
    # A model that classifies may have no base apart from itself, or call it some other way.
    return Trial(texts, seen[0] if seen else torch.empty(0), result, TOLERANCES[dtype.itemsize])


@torch.inference_mode()
def choose_forward(trial: Trial, head: Head, new_body: Callable[[], Body], is_quiet: bool) -> Forward:
    """Every rank must call this. They all see the same results, and so choose alike."""
    try:
        forward = _packed(trial, head, new_body())
    except (StartupError, MemoryError, torch.OutOfMemoryError):
        raise
    except Exception as error:  # A model's code can fail in any way on what it was not written for.
        if not is_quiet:
            reason = error if isinstance(error, UnpackableError) else f"code that fails on several ({error!r})"
            log.warning("Each text runs in a pass of its own, since this model has %s.", reason)
        forward = partial(_one_at_a_time, head)

    with explained("This model does not run over shoal's linears"):
        (ours,) = forward(trial.texts[-1:])
    if not trial.agrees(ours, trial.result):
        raise StartupError(
            f"This model's results differ from transformers' own, by {(ours - trial.result).norm():.2g} "
            f"in {trial.result.norm():.2g}, so shoal will not serve it. Try --dtype float32, or fewer shards."
        )
    return forward


def _packed(trial: Trial, head: Head, body: Body) -> Forward:
    states = body.states(trial.texts)
    if not trial.agrees(states[-1], trial.states):
        raise UnpackableError("positions or layers that shoal cannot keep to one text")
    if not all(own.equal(body.states([text])[0]) for own, text in zip(states, trial.texts, strict=True)):
        raise UnpackableError("layers whose results depend on the batch")
    results = head.packed(body, trial.texts)
    # A head that gives just the same from first tokens reads no others.
    if head.may_read_first_tokens and _gives(partial(head.from_first_tokens, body), trial.texts, results):
        return partial(head.from_first_tokens, body)
    return partial(head.packed, body)


def _gives(forward: Forward, texts: Sequence[Text], results: Tensor) -> bool:
    try:
        return forward(texts).equal(results)
    except ValueError:  # A decoder's head takes no batch unless it has a padding token.
        return False


def _one_at_a_time(head: Head, texts: Sequence[Text]) -> Tensor:
    def run(text: Text) -> Tensor:
        try:
            return head.alone(text)
        except torch.OutOfMemoryError:
            raise
        except (ValueError, IndexError, RuntimeError) as error:
            # Such as BART's head, given ids with no end token. The message may quote the text.
            kind, length = type(error).__name__, len(text.tokens)
            raise RejectedError(f"The model's code raised {kind} on a text of {length} tokens.") from error

    return torch.stack(list(map(run, texts)))
