"""Collectives through shared memory, for CPU workers that are all on one node.

gloo sends every byte through a TCP socket and a thread of its own, and these compete with the step for its core.
`links.py` moves the bytes, and `group.py` offers that as a backend of `torch.distributed`.
"""
