"""How rows are held and updated on each kind of device. `base` has the interface.

A new sparse optimizer needs its state and formula in `planner/rules.py`, which lists the remaining steps.
"""
