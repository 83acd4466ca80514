"""What the launcher, the router, the shards and the clients agree on. Nothing here imports torch."""
