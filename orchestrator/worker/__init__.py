"""A worker: one process that holds some rows and a copy of the dense model. Nothing here imports Ray.

`server` receives the driver's calls, `worker` implements them, `train_loop` runs steps, and `step` is one of them.
`transfer` moves rows in a resize.
"""
