"""Storage backends for a Zarr store's files: directory, zip archive, S3 and HTTP."""
