"""The planner decides which worker holds which rows of each table, and estimates the time and memory that this takes.

It imports neither torch nor Ray. `specs.py` has its inputs, `plan.py` has its output, `cost.py` has the cost model,
and `search.find_plan` is the entry point.
"""
