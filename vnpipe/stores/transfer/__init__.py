"""Copying stores, and staging and packing single-file stores."""
