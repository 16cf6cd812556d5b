"""Where a worker's rows lie: in host memory, or on its local disk behind a cache."""
