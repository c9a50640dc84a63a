"""The NCCL calls of one step, from the breakdown of a rank's share. See worker/model/reduce.h."""

from typing import NamedTuple

from .results import Json

OPERATIONS = ("reduce", "share_logits", "gather_picks")
GATHER_ROWS = 64  # LKS_GATHER_ROWS


class Collective(NamedTuple):
    calls: float
    hops: int  # around the ring
    bytes: float  # that the rank sends in one call


def collectives(row: Json, ranks: int) -> list[Collective]:
    """An all-to-all is taken to cost what an all-gather of as many bytes does."""
    rows = row["sequences"] if row["kind"] == "decode" else row["tokens"]
    made = []
    for op in (op for op in row["operations"] if op["name"] in OPERATIONS):
        calls, hops = op["calls"], ranks - 1
        if op["name"] == "reduce" and ranks == 2:  # an all-reduce
            hops *= 2
        elif op["name"] == "reduce" and rows > GATHER_ROWS:  # an all-to-all and an all-gather
            calls *= 2
        made.append(Collective(calls, hops, op["bytes"] / calls))
    return made
