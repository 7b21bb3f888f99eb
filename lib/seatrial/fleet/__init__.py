"""A fleet: its target file, its hosts over ssh, and its rented pods."""
