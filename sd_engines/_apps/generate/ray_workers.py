"""Spreads a list over Ray's actors. Ray places them, restarts one that dies, and repeats its picture."""

import contextlib
import os
from collections import deque
from collections.abc import Generator, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from ..._base.errors import EngineError, one_line
from ..._base.progress import Progress
from ..._store.store import Store
from ..terminal import shown_progress
from .list_worker import Drawn, ListWorker
from .loading import silence_library_advice
from .prompt_list import ListItem
from .ray_cluster import connected
from .request import GenerationRequest

_RETRIES = 3
_POLL_SECONDS = 1
"""Ray's wait is kept short, so that Ctrl-C ends it on every system."""


class PipelineActor:
    """Returns a user's mistake as a value, because Ray would put a traceback into a raised one's message."""

    def __init__(self, folder: str, flags: Mapping[str, Any], request: GenerationRequest) -> None:
        with contextlib.suppress(OSError):  # a machine without that folder can still use absolute paths
            os.chdir(folder)
        silence_library_advice()
        self._worker = ListWorker(flags, request)

    def load(self) -> EngineError | None:
        try:
            _ = self._worker.pipeline
        except EngineError as error:
            return EngineError(f"A Ray worker cannot load the model. {error.cause}", remedy=error.remedy)
        return None

    def draw(self, item: ListItem, record: str) -> Drawn | EngineError:
        try:
            return self._worker.draw(item, record, Progress())
        except EngineError as error:
            return EngineError(error.cause, remedy=error.remedy)


def actor_resources(nodes: Sequence[Mapping[str, float]], device: str | None) -> list[dict[str, float]]:
    """Returns what each actor asks Ray for: one GPU, or on the CPU as many cores as every machine has."""
    if device not in (None, "cpu", "cuda"):
        raise EngineError(
            f"Ray chooses each worker's GPU, so --device cannot be {device}.",
            remedy="Use cpu or cuda. CUDA_VISIBLE_DEVICES limits the GPUs of a local Ray.",
        )
    if device != "cpu" and (gpus := sum(int(node.get("GPU", 0)) for node in nodes)):
        return [{"num_gpus": 1, "num_cpus": 0}] * gpus
    cores = [int(node["CPU"]) for node in nodes if node.get("CPU", 0) >= 1]
    if device == "cuda" or not cores:
        raise EngineError(
            f"Ray has no {'GPU' if device == 'cuda' else 'machine that takes work'}.",
            remedy="Add one to the cluster, or choose another --device.",
        )
    return [{"num_cpus": min(cores)}] * len(cores)


def draw_on_ray(
    address: str, flags: Mapping[str, Any], request: GenerationRequest, records: Mapping[ListItem, str]
) -> Generator[Drawn, None, None]:
    """Yields each item's picture once, as they finish. Only the caller writes files."""
    flags = {**flags, "store": str(Store(flags["store"]).root.absolute())}
    with connected(address) as ray:
        nodes = [node["Resources"] for node in ray.nodes() if node["Alive"]]
        actor = ray.remote(max_restarts=-1, max_task_retries=_RETRIES, scheduling_strategy="SPREAD")
        actors = [
            actor(PipelineActor).options(**resources).remote(str(Path.cwd()), flags, request)
            for resources in actor_resources(nodes, flags["device"])[: len(records)]
        ]
        yield from _results(ray, actors, records)


def _results(ray: Any, actors: Sequence[Any], records: Mapping[ListItem, str]) -> Iterator[Drawn]:
    """Gives the next item to whichever actor is free. One that Ray has not placed yet gets none."""
    waiting, idle, done = deque(records), [], 0
    tasks: dict[Any, tuple[Any, ListItem | None]] = {each.load.remote(): (each, None) for each in actors}
    while done < len(records):
        with shown_progress() as progress:
            progress.report(done / len(records), f"{done} of {len(records)} done on Ray")
            while not (finished := ray.wait(list(tasks), timeout=_POLL_SECONDS)[0]):
                pass
        actor, item = tasks.pop(finished[0])
        drawn = _outcome(ray, finished[0], item)
        idle.append(actor)
        done += drawn is not None
        # The first picture is drawn alone, so that each engine is exported and timed once for all actors.
        while idle and waiting and (done or len(waiting) == len(records)):
            actor, item = idle.pop(), waiting.popleft()
            tasks[actor.draw.remote(item, records[item])] = actor, item
        if drawn:
            yield drawn


def _outcome(ray: Any, task: Any, item: ListItem | None) -> Drawn | None:
    try:
        outcome: Drawn | EngineError | None = ray.get(task)
    except ray.exceptions.RayTaskError:  # a bug of ours, with its traceback
        raise
    except ray.exceptions.RayError as error:
        work = f"draw line {item.line}" if item else "load the model"
        raise EngineError(
            f"Ray gave up trying to {work} ({one_line(error)}).",
            remedy="Check that every machine has SD Engines and enough memory, then run the command again.",
        ) from error
    if isinstance(outcome, EngineError):
        raise outcome
    return outcome
