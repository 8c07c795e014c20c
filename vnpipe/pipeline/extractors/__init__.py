"""Frames and audio to feature steps."""
