"""Makes torchvision order equal scores by their index, as mylib does.

torchvision leaves their order to `sort` and `topk`, which promise none. In 16 bits many scores are equal.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from mylib.compat.clients import Arguments


def with_ties_by_index(kept: Tensor, arguments: Arguments) -> Tensor:
    """The result of `batched_nms`, with each run of equal scores in the order of its indices."""
    scores = arguments["scores"][kept]
    runs = (scores != scores.roll(1)).cumsum(0)
    return kept[(runs * len(arguments["scores"]) + kept).argsort()]


def run_with_stable(run: Callable[[], Any], *methods: Any) -> Any:
    """Meanwhile these methods, `Tensor.sort` or `Tensor.topk` of a vector, put the first of equal values first."""
    with _Stable(methods):
        return run()


class _Stable(TorchFunctionMode):
    def __init__(self, methods: tuple[Any, ...]) -> None:
        super().__init__()
        self._methods = methods

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if function not in self._methods:
            return function(*args, **kwargs)
        if function is Tensor.sort:
            return torch.sort(*args, **{**kwargs, "stable": True})
        vector, count = args
        return tuple(part[:count] for part in torch.sort(vector, descending=True, stable=True))
