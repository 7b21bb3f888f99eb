"""The adapter pipeline: exporting a corpus, training, the eval gate, and the steps that chain them."""
