"""Decoding audio to mono samples that are aligned with the video's timestamps."""
