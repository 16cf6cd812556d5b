"""What a run tells people and tools: events, progress, TensorBoard, Prometheus and the report."""
