"""Implements `sd-engines generate`."""

import sys
from typing import Any

from ..._base.errors import EngineError
from ..._base.progress import SubProgress
from ..generate.comparison import Comparison
from ..generate.images import read_image, read_mask
from ..generate.loading import silence_library_advice
from ..generate.output import OutputWriter
from ..generate.pipeline import AcceleratedPipeline, PipelineOptions
from ..generate.request import GenerationRequest
from ..generate.source import warn_of_unknown_prompts
from ..terminal import print_json, print_table, shown_progress
from .generate_list import generate_list, print_saved


def generate_command(
    model: str | None,
    config: str | None,
    loras: list[str] | None,
    backend: str,
    precision: str,
    step_cache: str,
    device: str | None,
    store: str | None,
    image: str | None,
    mask: str | None,
    count: int,
    out: str,
    compare: bool,
    prompts: str | None,
    ray: str | None,
    as_json: bool,
    **fields: Any,
) -> int:
    silence_library_advice()
    flags: dict[str, Any] = {"model": model, "config": config, "loras": loras, "backend": backend}
    flags |= {"precision": precision, "step_cache": step_cache, "device": device, "store": store}
    start = None if image is None else read_image(image)
    marked = None if mask is None else read_mask(mask, start)
    request = GenerationRequest(image=start, mask=marked.image if marked else None, **fields)
    if marked:
        print(marked.summary, file=sys.stderr)
    if prompts is not None:
        if compare:
            raise EngineError("--compare does not go with --prompts.", remedy="Compare with one --prompt.")
        return generate_list(prompts, ray, flags, request, count, out, as_json)
    if ray is not None:
        raise EngineError("--ray spreads a list over its workers.", remedy="Give one with --prompts FILE.")

    options = PipelineOptions.parse(**flags)
    source = options.source
    request.check(source)
    writer = OutputWriter(out, source.type.suffix, count)
    warn_of_unknown_prompts(source, [request.prompt])

    pipeline = AcceleratedPipeline(options)
    all_params = request.resolve(source, pipeline.pipe, count)
    with shown_progress() as progress:
        comparison = (
            Comparison(pipeline, all_params[0], SubProgress(progress, 0, 1, "Warming up"))
            if compare
            else None
        )

    results = []
    told: set[str] = set()
    for index, params in enumerate(all_params):
        with shown_progress() as progress:
            share = SubProgress(progress, index / count, (index + 1) / count, f"{index + 1} of {count}")
            output = (comparison or pipeline).generate(params, share)
        path = writer.save(output, index)
        results.append({"path": str(path.absolute()), **output.to_json()})
        if not as_json:
            print_saved(path, params.seed, output.summaries(), told)

    if as_json:
        print_json({"results": results, "comparison": comparison and comparison.to_json()})
    elif comparison:
        print()
        print_table(comparison.rows())
    return 0
