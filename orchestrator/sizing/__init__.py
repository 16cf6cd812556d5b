"""Find out what a job needs before it runs: the dry run of `shardwise plan`, and `shardwise calibrate`."""
