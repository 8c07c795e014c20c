"""Training one run's folds, locally or on a cluster, and computing their results."""
