"""Draws the items of a list with one pipeline, in the command's own process or in one of Ray's."""

import functools
from collections.abc import Generator, Mapping
from dataclasses import dataclass, replace
from typing import Any

from ..._base.errors import EngineError
from ..._base.progress import Progress, SubProgress
from ..terminal import shown_progress
from .pipeline import AcceleratedPipeline, PipelineOptions
from .prompt_list import ListItem
from .request import GenerationRequest


@dataclass(frozen=True)
class Drawn:
    """A finished picture, in a form that can pass between processes."""

    item: ListItem
    data: bytes
    """The bytes of its file."""
    json: dict[str, Any]
    summaries: list[str]


class ListWorker:
    def __init__(self, flags: Mapping[str, Any], request: GenerationRequest) -> None:
        """`flags` are the arguments of `PipelineOptions.parse`. Nothing is loaded yet."""
        self._flags, self._request = flags, request

    @functools.cached_property
    def pipeline(self) -> AcceleratedPipeline:
        return AcceleratedPipeline(PipelineOptions.parse(**self._flags))

    def draw(self, item: ListItem, record: str, progress: Progress) -> Drawn:
        pipeline, seed = self.pipeline, self._request.seed
        request = replace(self._request, prompt=item.prompt)
        (params,) = request.resolve(pipeline.options.source, pipeline.pipe)
        if seed is not None:
            params = replace(params, seed=seed + item.variation)
        try:
            output = pipeline.generate(params, progress)
        except EngineError as error:
            raise EngineError(f"Stopped at line {item.line}. {error.cause}", remedy=error.remedy) from error
        return Drawn(item, output.encoded(record), output.to_json(), output.summaries())


def draw_here(
    flags: Mapping[str, Any], request: GenerationRequest, records: Mapping[ListItem, str]
) -> Generator[Drawn, None, None]:
    """Draws the items in order. `records` has the text that each one's file must hold."""
    worker, count = ListWorker(flags, request), len(records)
    _ = worker.pipeline  # it shows a progress of its own
    for index, (item, record) in enumerate(records.items()):
        with shown_progress() as progress:
            share = SubProgress(progress, index / count, (index + 1) / count, f"{index + 1} of {count}")
            drawn = worker.draw(item, record, share)
        yield drawn
