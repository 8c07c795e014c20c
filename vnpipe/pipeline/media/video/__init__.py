"""Decoding video frames, and converting them to upright RGB of a fixed size."""
