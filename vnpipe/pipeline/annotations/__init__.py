"""Imports annotations from a spreadsheet into a store, and exports them."""
