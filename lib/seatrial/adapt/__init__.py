"""From a corpus to a served adapter: what the scripts of each stage share."""
