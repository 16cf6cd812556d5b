"""Read and change rows by key, in a checkpoint or in a running job. `client` has the public `RowStore`."""
