"""Uses a trained model: exports it, loads an export, and scores data. Nothing in this package needs Ray."""
