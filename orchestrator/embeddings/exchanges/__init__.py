"""The two ways in which a table's values reach the model. The plan says which each table uses.

`pooled`: the rows' owner sends the sum of each bag. `rows`: it sends each row that is asked for, once.
"""
