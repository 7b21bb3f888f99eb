"""A fleet: its target file, its hosts over ssh, its rented pods and its Railway services."""
