"""Reads and steers the choice of experts in transformers, whose routers all call torch.topk."""

import base64
import contextlib
import io
from collections.abc import Iterator
from typing import Any
from unittest import mock

import numpy as np
import torch


def of_result(result: dict[str, Any]) -> torch.Tensor:
    """Lockstep's routes as [layer][position][top_k], without the zeros of dense layers."""
    routes = np.load(io.BytesIO(base64.b64decode(result["routed_experts"]))).swapaxes(0, 1)
    return torch.from_numpy(routes[routes.any((1, 2))].astype(np.int64))


@contextlib.contextmanager
def forced(result: dict[str, Any], choices: list[torch.Tensor]) -> Iterator[None]:
    """Makes one forward pass take the result's routes, if it has any, and adds to `choices` those
    that each layer would have taken."""
    if "routed_experts" not in result:
        yield
        return
    routes, topk = of_result(result), torch.topk
    own: list[torch.Tensor] = []

    def choose(scores: torch.Tensor, k: int, dim: int = -1) -> tuple[torch.Tensor, torch.Tensor]:
        ids = routes[len(own)].to(scores.device)
        own.append(topk(scores, k, dim).indices.cpu())
        return scores.gather(dim, ids), ids

    with mock.patch.object(torch, "topk", choose):
        yield
    choices.append(torch.stack(own).view_as(routes))


def count_flips(routes: list[torch.Tensor], exact: list[torch.Tensor]) -> int:
    """The tokens, in each layer, that have another set of experts."""
    found, wanted = (torch.cat(x, 1).sort().values for x in (routes, exact))
    return int((found != wanted).any(-1).sum())
