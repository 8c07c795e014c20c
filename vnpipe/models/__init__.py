"""The networks and their preprocessing, the run format, and the scorer."""
