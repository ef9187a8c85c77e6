"""Replay a training step as one CUDA graph. A small network otherwise leaves the GPU waiting for kernel launches."""

from collections.abc import Callable

import torch
from torch import Tensor

_EAGER_CALLS = 3


class GraphedStep:
    """Wraps a function with static shapes and no host synchronisation. Each call executes it exactly once.

    The first calls run eagerly on a side stream, as capture requires: they create the optimiser's state and let cuDNN
    select its algorithms. The result of a replay is overwritten by the next.
    """

    def __init__(self, function: Callable[[], Tensor]) -> None:
        self._function, self._call_count = function, 0
        self._stream = torch.cuda.Stream()  # type: ignore[no-untyped-call]
        self._graph = torch.cuda.CUDAGraph()

    def __call__(self) -> Tensor:
        self._call_count += 1
        if self._call_count <= _EAGER_CALLS:
            torch.cuda.synchronize()
            with torch.cuda.stream(self._stream):
                self._result = self._function()
            torch.cuda.synchronize()
            return self._result
        if self._call_count == _EAGER_CALLS + 1:
            with torch.cuda.graph(self._graph, stream=self._stream):
                self._result = self._function()
        self._graph.replay()
        return self._result
