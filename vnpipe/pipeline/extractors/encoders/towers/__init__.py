"""Inference-only implementations of the named encoders, which read the hub's weights directly.

Unlike Transformers' models, they load one tower, prepack its weights for oneDNN, compute only the
tokens that the embedding needs, and save each worker several seconds of imports.
"""
