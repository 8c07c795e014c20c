"""Presentation of results: text tables, plots, HTML pages and `predict`'s output files."""
