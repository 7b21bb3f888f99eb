"""What the timed probes share: prompts, streams, replies and their figures."""
