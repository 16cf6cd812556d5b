"""Which rows have changed, for checkpoints, and what they were before, for going back after a failure."""
