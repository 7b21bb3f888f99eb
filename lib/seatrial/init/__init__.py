"""A first shape: from a model's name, a command line, a Compose file, a recipe or a llama-swap config."""
