"""Applies a model's generation_config.json to a request."""

from typing import Any

from msgspec.structs import replace

from shoal_proto.errors import InvalidRequestError
from shoal_proto.limits import MAX_LOGIT_BIASES
from shoal_proto.model import ModelDescription
from shoal_router.request import Request

# Gives a probability of 0 at every allowed temperature. It is finite, so that a grammar can still force the token.
_SUPPRESSION_BIAS = -1e6


def apply_generation_defaults(request: Request, model: ModelDescription) -> Request:
    """Fills in the options that `request` omits, and adds the model's stop strings and suppressed tokens to its own."""
    defaults = model.generation_defaults.items()
    changes: dict[str, Any] = {field: value for field, value in defaults if getattr(request, field) is None}
    if model.stop_strings and not request.ignore_eos:
        changes["stop"] = list(dict.fromkeys([*request.stop, *model.stop_strings]))
    if biases := {token: _SUPPRESSION_BIAS for token in model.suppressed_tokens if 0 <= token < model.vocab_size}:
        changes["logit_bias"] = biases | request.logit_bias
        if len(changes["logit_bias"]) > MAX_LOGIT_BIASES:
            name = request.dialect.name_of("logit_bias")
            raise InvalidRequestError(
                f"`{name}` must have at most {MAX_LOGIT_BIASES - len(biases)} entries, since the model's "
                f"generation_config.json suppresses {len(biases)} tokens.",
                name,
            )
    return replace(request, **changes) if changes else request
