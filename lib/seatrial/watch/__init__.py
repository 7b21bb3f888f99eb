"""The watcher, which keeps the live release serving, and the live view. Nothing here imports a heavy library."""
