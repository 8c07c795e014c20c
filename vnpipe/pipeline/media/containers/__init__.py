"""Opening, recognizing and validating container files, and reading their packets."""
