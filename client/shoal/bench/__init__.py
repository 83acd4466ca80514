"""`shoal bench`: the standard workloads, for any OpenAI-compatible server."""
