"""Limits that the router enforces and that shards size their tables by."""

MAX_LOGIT_BIASES = 1024
MAX_TOP_LOGPROBS = 20
