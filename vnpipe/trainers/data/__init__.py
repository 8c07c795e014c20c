"""Training data: batch loading, fold assignment, duplicate detection and the audit."""
