"""A model's embeddings: read from a store, or encoded from a store's images and cached."""
