"""A task turns a batch and its embeddings into outputs, a loss and metrics."""
