"""CUDA graphs for inference. Launching a network's kernels one by one takes longer than running them."""

import threading
from collections import Counter
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

_EAGER_CALL_COUNT = 2  # For each shape, before it is captured.
_MAX_GRAPH_COUNT = 8  # None is evicted, since images of many sizes would then be captured repeatedly.
_CAPTURE_LOCK = threading.Lock()  # A process can capture one graph at a time.


class _Graph(NamedTuple):
    graph: torch.cuda.CUDAGraph
    static_input: Tensor
    static_outputs: Sequence[Tensor]


class GraphedFunction:
    """Calls `function`, and replays it as a graph for the input shapes that repeat. It is thread-safe.

    `function` must not depend on Python state that changes. If it cannot be captured, it stays eager.
    """

    def __init__(self, function: Callable[[Tensor], Sequence[Tensor]]) -> None:
        self._function, self._lock = function, threading.Lock()
        self._call_counts = Counter[torch.Size]()
        self._graphs: dict[torch.Size, _Graph | None] = {}  # None if the capture has failed.
        self._memory_pool = torch.cuda.graph_pool_handle()

    def __call__(self, x: Tensor) -> Sequence[Tensor]:
        with self._lock, torch.cuda.device(x.device):
            if x.shape not in self._graphs:
                self._call_counts[x.shape] += 1
                if self._call_counts[x.shape] <= _EAGER_CALL_COUNT or len(self._graphs) == _MAX_GRAPH_COUNT:
                    return self._function(x)
                self._graphs[x.shape] = self._capture_graph(x.clone())
            if not (captured := self._graphs[x.shape]):
                return self._function(x)
            graph, static_input, static_outputs = captured
            static_input.copy_(x)
            graph.replay()
            return [output.clone() for output in static_outputs]  # Any graph's next replay overwrites them.

    def _capture_graph(self, static_input: Tensor) -> _Graph | None:
        # A capture cannot create this thread's cuBLAS and cuDNN handles.
        self._function(static_input)
        graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
        try:
            # The outer context restores the stream after a failure. "thread_local" lets other threads
            # download earlier results meanwhile.
            with (
                _CAPTURE_LOCK,
                torch.cuda.stream(stream),
                torch.cuda.graph(graph, self._memory_pool, stream, "thread_local"),
            ):
                return _Graph(graph, static_input, self._function(static_input))
        except RuntimeError:  # A backbone synchronises with the host, or the graph's memory does not fit.
            # A failed capture leaves the generator in capture mode, in which sampling raises an error.
            generator = torch.cuda.default_generators[static_input.device.index]
            generator.graphsafe_set_state(generator.clone_state())
            return None
