"""Finds how close a model's top-k choices come to a tie, where rounding decides the answer."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch.overrides import TorchFunctionMode


class NarrowestChoice(TorchFunctionMode):
    """While it is entered, `gap` follows the least lead of a last chosen score over the next."""

    gap = math.inf

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: Any,
        args: tuple[Any, ...] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        result = func(*args, **(kwargs or {}))
        if func in (torch.topk, torch.Tensor.topk):
            scores, count = args[0], result.values.shape[-1]
            if scores.shape[-1] > count:
                best = scores.topk(count + 1).values.flatten(end_dim=-2)
                # A masked key is no rival.
                rivals = best[best[:, -1] > torch.finfo(best.dtype).min / 2]
                self.gap = min([self.gap, *(rivals[:, -2] - rivals[:, -1]).tolist()])
        return result
