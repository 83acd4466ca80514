"""One shard: a tensor-parallel slice of a model, its KV pages, and the runner that steps them."""
