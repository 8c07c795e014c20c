"""Training and evaluation: stores in, runs and metrics out."""
