"""The CUDA calls that back ends share. It is kept this thin because only a GPU can run it."""

import contextlib
from collections.abc import Callable, Iterator

import torch


class Stream:
    """A stream of our own. torch's default one waits for all others, and cannot be captured."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._stream = torch.cuda.Stream(device)

    @property
    def handle(self) -> int:
        return int(self._stream.cuda_stream)

    @contextlib.contextmanager
    def joined(self) -> Iterator[None]:
        """What the block queues here runs after torch's earlier work and before its later work.

        torch's stream stays the current one, so its allocator needs no word of ours: memory that is
        freed after the block is used again only behind what the block queued.
        """
        theirs = torch.cuda.current_stream(self._device)
        self._stream.wait_event(theirs.record_event())
        try:
            with torch.cuda.device(self._device):
                yield
        finally:
            theirs.wait_event(self._stream.record_event())

    def capture(self, enqueue: Callable[[], None]) -> Callable[[], None]:
        """Records what `enqueue` queues here as a CUDA graph, and runs none of it. The result replays it."""
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.stream(self._stream):
            # A WebUI's other threads go on using the GPU, for previews and memory readings.
            graph.capture_begin(capture_error_mode="thread_local")
            try:
                enqueue()
            finally:
                graph.capture_end()

        def replay() -> None:
            with torch.cuda.stream(self._stream):
                graph.replay()

        return replay

    def wait(self) -> None:
        """For before a runtime frees memory of its own, which torch's stream order does not guard."""
        self._stream.synchronize()
