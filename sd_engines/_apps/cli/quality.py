"""Implements `sd-engines bench --quality`."""

import tempfile

import torch

from ..._runtime.step_cache.schedule import OFF
from .. import builtin_model
from ..bench import samplers
from ..bench.quality import USUAL_STEPS, ModeResult, contact_sheet
from ..generate.comparison import compare_by_sampler, compare_speed_modes, require_samplers
from ..generate.loading import silence_library_advice
from ..generate.output import OutputWriter
from ..generate.pipeline import AcceleratedPipeline, PipelineOptions
from ..generate.request import GenerationRequest
from ..terminal import print_json, print_table, shown_progress

_COLUMNS = ("Mode", "Denoising", "Speed-up", "PSNR", "Follows the prompt")


def quality_command(
    count: int,
    by_sampler: bool | None,
    model: str | None,
    config: str | None,
    prompt: str | None,
    size: tuple[int, int] | None,
    out: str,
    backend: str,
    precision: str,
    device: str | None,
    as_json: bool,
) -> int:
    silence_library_advice()
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as store:
        options = PipelineOptions.parse(model, config, None, backend, precision, OFF, device, store)
        request = GenerationRequest(prompt, size=size, steps=USUAL_STEPS, seed=0)
        request.check(options.source)
        writer, pipeline = OutputWriter(out, ".png", 1), AcceleratedPipeline(options)
        all_params = request.resolve(options.source, pipeline.pipe, count)
        if by_sampler := options.source.is_built_in if by_sampler is None else by_sampler:
            require_samplers(pipeline)
        with shown_progress() as progress:
            results = compare_speed_modes(pipeline, all_params, progress)
        path = writer.write(contact_sheet(results), "speed-modes")
        with shown_progress() as progress:
            sampled = compare_by_sampler(pipeline, all_params, progress) if by_sampler else []
    known = {scene.prompt: scene for scene in builtin_model.SCENES} if options.source.is_built_in else {}
    scenes = [known[params.prompt] for params in all_params if params.prompt in known]

    def followed(result: ModeResult) -> int | None:
        readings = (
            builtin_model.read(torch.from_numpy(each.pixels).permute(2, 0, 1)) for each in result.images
        )
        return sum(map(builtin_model.Reading.shows, readings, scenes)) if scenes else None

    if as_json:
        keys = ("seconds", "speedup", "psnr")
        modes = [
            {
                "title": each.mode.title,
                **{key: getattr(each, key) for key in keys},
                "followed": followed(each),
            }
            for each in results
        ]
        figures = {"modes": modes, "samplers": list(map(vars, sampled))}
        print_json({"model": options.source.name, "pictures": count, **figures, "path": str(path.absolute())})
        return 0
    rows = (
        (
            each.mode.title,
            f"{each.seconds:.2f} s",
            f"{each.speedup:.2f}x",
            "-" if each.psnr is None else f"{each.psnr:.1f} dB",
            f"{followed(each)} of {count}" if scenes else "-",
        )
        for each in results
    )
    print_table([_COLUMNS, *rows])
    if sampled:
        print("\nEach cache beside the plain steps that its time would buy on a full-size SD 1.5:")
        print_table(samplers.table(sampled))
    print(f"\nSide by side: {path}")
    return 0
