"""The driver: the process that `shardwise train` starts. It owns the workers, the plan and the commits of checkpoints.

Workers run many steps for each call of the driver.
`run` sets a run up, `policy` decides what to do next, and `controller` does it.
`worker_pool` starts, watches and replaces workers, and is where a dead one is noticed. `resharder` conducts a resize.
"""
