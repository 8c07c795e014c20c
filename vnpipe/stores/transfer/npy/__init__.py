"""`vnpipe copy --format npy`: one NumPy file for each clip and feature."""
