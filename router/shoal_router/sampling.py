"""A request's sampling options as shards take them: in float32, where a zero turns an option off."""

from shoal_proto.shard_pb2 import LOGPROBS_PROCESSED, LOGPROBS_RAW, Sampling
from shoal_router.request import Request

# Below this, dividing by the temperature only risks an overflow: the likeliest token wins all the same.
_GREEDY_TEMPERATURE = 1e-5
# Keeps just one token, as any smaller mass would, but does not round to the zero that means "off".
_LEAST_MASS = 1e-9


def shard_sampling(request: Request, vocab_size: int, seed: int, choice: int) -> Sampling:
    """An option reaches the shards under its own name. Only one whose "off" is not a zero needs a line here."""
    options = request.sampling()
    temperature = options.get("temperature", 1)
    options["temperature"] = temperature if temperature >= _GREEDY_TEMPERATURE else 0
    options["top_k"] = request.top_k if 0 < (request.top_k or 0) < vocab_size else 0
    options["top_p"], options["typical_p"] = _mass(request.top_p), _mass(request.typical_p)
    if request.repetition_penalty == 1:
        del options["repetition_penalty"]
    if request.dialect.penalises_share:
        options["share_penalty"] = options.pop("frequency_penalty", 0)
    sampling = Sampling(logit_bias=request.logit_bias, seed=seed % 2**64, choice=choice, **options)
    if request.logprobs:
        sampling.logprobs = LOGPROBS_PROCESSED if request.dialect.processes_logprobs else LOGPROBS_RAW
        sampling.top_logprobs = min(request.top_logprobs, vocab_size)
    return sampling


def _mass(probability: float | None) -> float:
    return 0 if probability is None or probability > 1 - 2**-24 else max(probability, _LEAST_MASS)
