"""From a shape file to a release, and the store of releases. Nothing here starts a service."""
