"""What `predict --out` writes: saved results, CSV files, subtitles, clips and the report."""
