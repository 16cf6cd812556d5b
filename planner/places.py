"""The search writes where a table is as one integer, its "place". A place from 0 up is the rank that holds all of it.

In the planner, a "whole" table is on one rank, and a "spread" table has one of the other shardings.
"""

from planner.specs import Sharding

UNPLACED = -1
ROW_WISE = -2
REPLICATED = -3
#: The shardings that put a table on every rank have one place each.
ON_ALL_RANKS: dict[int, Sharding] = {ROW_WISE: "row_wise", REPLICATED: "replicated"}
_FIRST_NODE = min(ON_ALL_RANKS) - 1


def on_node(node: int) -> int:
    """The place of a table whose rows are divided among one node's workers. Nodes count in rank order."""
    return _FIRST_NODE - node


def node_of(place: int) -> int:
    return _FIRST_NODE - place


def place_of(sharding: Sharding, rank: int, node: int) -> int:
    """The place of a table that has this sharding, and of which `rank` on `node` holds some."""
    places: dict[Sharding, int] = {"table_wise": rank, "table_row_wise": on_node(node)}
    places |= {name: place for place, name in ON_ALL_RANKS.items()}
    return places[sharding]


def sharding_of(place: int) -> Sharding:
    if place >= 0:
        return "table_wise"
    return "table_row_wise" if place <= _FIRST_NODE else ON_ALL_RANKS[place]
