"""The embedding tables. All code that touches TorchRec or fbgemm in training is here.

`collection` has the sharded lookup and update, and `sharding` builds TorchRec's module for a plan. `backends` has what
differs between CPUs and GPUs, `storage` the memory and disk that rows lie in, and `tracking` which rows have changed.
"""
