"""A model's stack of text layers, apart from the head after it and any vision tower before it."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from torch import nn
from transformers import GenerationMixin, PreTrainedModel


def layers_of(model: PreTrainedModel) -> PreTrainedModel:
    decoder = model.get_decoder()
    if issubclass(type(decoder), GenerationMixin):  # Some models count their head in.
        return next(child for child in decoder.children() if isinstance(child, PreTrainedModel))
    return decoder


def name_of(module: nn.Module | None, model: nn.Module) -> str | None:
    return next((name for name, each in model.named_modules() if each is module), None)


@contextmanager
def stand_in(module: nn.Module, forward: Callable[..., Any]) -> Iterator[None]:
    """Lets the model run without this module, to reach what it does before it or after it."""
    module.forward = forward
    try:
        yield
    finally:
        del module.forward
