"""Take a box from a shape file to a proven LLM deployment, or put it back as it was."""

__version__ = "0.1.0"
