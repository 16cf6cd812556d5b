"""Where a worker keeps its embedding rows: in host memory, or on its local disk behind a cache."""
