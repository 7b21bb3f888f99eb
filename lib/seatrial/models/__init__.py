"""Models' files: the hub, checkpoints, cache geometry, GGUF, chat rows, KV scales and adapters."""
