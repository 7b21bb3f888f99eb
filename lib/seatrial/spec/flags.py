"""The spelling of an engine's flags in a shape."""


def flag_name(key: str) -> str:
    """Return the spelling that `max_num_seqs` and `--max-num-seqs` share."""
    return key.lstrip("-").replace("_", "-")
