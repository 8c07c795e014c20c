"""Verification of a store: detecting corruption, and distinguishing it from edits."""
