"""The clips that a model reads, and the batches of views that it is given."""
