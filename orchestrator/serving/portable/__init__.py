"""Exports that run without Shardwise: graphs in ONNX, or in the `.pt2` files of `torch.export`.

`inputs.py` says what a graph takes, `graph.py` is the module that is traced, `formats.py` saves and runs it, and
`convert.py` turns an ordinary export into graphs, which it checks against that export.
"""

FORMATS = ("onnx", "pt2")
#: Tables go into the graphs, smallest first, up to this size in total. An ONNX file holds 2 GiB at most.
DEFAULT_TABLE_BYTES = 2**30
