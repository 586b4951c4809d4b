"""Implements `sd-engines bench`."""

from ..._base.device import named_device
from ..._base.errors import EngineError
from ..._base.presets import CUSTOM, Preset
from ..._models.architecture import Role
from ..._models.loading import read_model
from ..._models.model import random_model
from ..._models.registry import ARCHITECTURES
from ..._models.unet.architecture import UNetArchitecture
from ..._runtime.request import Request
from ..._runtime.step_cache.schedule import parse_schedule
from ..._store.engine import WeightMode
from ..._store.store import Store
from ..bench import report
from ..bench.contenders import SD_CPP, default_contenders, named, quantised_in
from ..bench.extras import Extras
from ..bench.patches import PATCHES
from ..bench.run import profile_for, run_benchmark
from ..bench.simulated_host import SimulatedHost
from ..terminal import print_json, print_table, shown_progress


def bench_command(
    model: str | None,
    layout: str | None,
    size: tuple[int, int] | None,
    frames: int | None,
    batch: int,
    tokens: int,
    rounds: int | None,
    steps: int | None,
    picture: bool,
    contenders: list[str] | None,
    compile_mode: str | None,
    loras: int | None,
    switches: int,
    controlnet: bool,
    patches: bool,
    patch_names: list[str],
    step_cache: list[str],
    profile: bool,
    quality: int | None,
    samplers: bool | None,
    prompt: str | None,
    config: str | None,
    out: str | None,
    backend: str,
    precision: str,
    device: str | None,
    gpu_arch: int | None,
    as_json: bool,
) -> int:
    patch_names = _known_patches([*patch_names, *(PATCHES if patches else ())])
    needs_a_unet = bool(loras or controlnet or patch_names)
    if picture:
        others = (frames, compile_mode, needs_a_unet, profile, quality, samplers, out, gpu_arch)
        if any(others) or (batch, tokens) != (2, 75):
            raise EngineError(
                "--picture times one plain image from prompt to pixels.",
                remedy="Keep to MODEL or --layout, --size, --steps, --rounds, --contenders, --step-cache, "
                "--prompt, --config, --backend, --precision and --device.",
            )
        from .picture import picture_command

        return picture_command(
            model=model,
            layout=layout,
            config=config,
            prompt=prompt,
            size=size,
            steps=steps,
            rounds=rounds,
            contenders=contenders,
            step_cache=step_cache,
            backend=backend,
            precision=precision,
            device=device,
            as_json=as_json,
        )
    if SD_CPP.name in (contenders or ()):
        raise EngineError(f"{SD_CPP.title} generates only whole images.", remedy="Add --picture.")
    if gpu_arch is not None:
        if any((rounds, steps, contenders, compile_mode, needs_a_unet, step_cache, profile, quality)):
            raise EngineError(
                "--gpu-arch counts kernels, and runs nothing.", remedy="Leave out the timing flags."
            )
        if backend not in ("auto", "trt") or precision not in ("auto", "fp16"):
            raise EngineError(
                "--gpu-arch compares TensorRT plans in fp16.", remedy="Leave out --backend and --precision."
            )
    if quality:
        if layout or frames or contenders or needs_a_unet or step_cache or profile:
            raise EngineError(
                "--quality generates images, and times no contenders.", remedy="Leave out the timing flags."
            )
        from .quality import quality_command

        return quality_command(
            quality, samplers, model, config, prompt, size, out or ".", backend, precision, device, as_json
        )
    if prompt or config or out or samplers:
        raise EngineError(
            "--prompt, --config, --out and --samplers go with --quality, and the first two with --picture.",
            remedy="Add one of those, or leave them out.",
        )
    preset = Preset(CUSTOM, profile_for(*size or (512, 512), batch, frames, tokens))
    request = Request.parse(Store(), backend=backend, precision=precision)
    quantised = request.precision if request.precision and request.precision.is_quantised else None
    floats = None if quantised else request.precision
    schedules = list(filter(None, map(parse_schedule, step_cache)))
    chosen = named(contenders, backend) if contenders else None
    layout = layout or "sd15"
    if layout not in ARCHITECTURES:
        raise EngineError(
            f"There is no layout {layout!r}.", remedy=f"Use one of: {', '.join(ARCHITECTURES)}."
        )
    unet = random_model(ARCHITECTURES[layout]) if model is None else read_model(model)
    architecture = unet.architecture
    if architecture.role is Role.CONTROLNET:
        raise EngineError(
            f"{model} is a ControlNet.", remedy="Give a checkpoint, with --controlnet to time one beside it."
        )
    if architecture.role is Role.TEXT_ENCODER:
        raise EngineError(
            f"{model} is a text encoder.", remedy="Give a pipeline; `export` times a text encoder."
        )
    if needs_a_unet and not isinstance(architecture, UNetArchitecture):
        raise EngineError(
            f"--loras, --controlnet, --patches and --patch are for UNets, not {architecture.family}.",
            remedy="Leave them out.",
        )
    if schedules and not all(schedule.cut(architecture.blocks) for schedule in schedules):
        raise EngineError(
            f"There is no step cache for {architecture.family}.", remedy="Leave out --step-cache."
        )
    shape = architecture.limits.bounds(architecture.limits.profile_for(preset)).optimum._replace(
        unet_batch=batch
    )
    if frames and not shape.frames:
        raise EngineError(f"{architecture.family} makes no video.", remedy="Leave out --frames.")
    if needs_a_unet and chosen and all(x.weights in (None, WeightMode.BAKED) for x in chosen):
        raise EngineError(
            "--loras, --controlnet, --patches and --patch need an engine that is not baked.",
            remedy="Add one, such as ort.",
        )

    subject = model or f"{layout} with random weights"
    if gpu_arch is not None:
        from .plans import plans_command

        return plans_command(unet, subject, shape, gpu_arch, as_json)

    with shown_progress() as progress:
        progress.report(0, "Reading the weights")
        host = SimulatedHost(unet, named_device(device), backend, floats)
        extras = Extras(host, loras, switches, controlnet, profile, patch_names)
        chosen = chosen or default_contenders(host.binding, backend)
        if quantised and all(each.precision is not quantised for each in chosen):
            chosen.append(quantised_in(quantised, host.binding))
        result = run_benchmark(
            host.binding,
            progress,
            precision=floats,
            shape=shape,
            rounds=rounds,
            steps=steps,
            contenders=chosen,
            schedules=schedules,
            compile_mode=compile_mode,
            watch=host.watch,
            while_loaded=extras.measure,
        )
    if not as_json:
        print_table([("Model", f"{subject}, {report.setting(result)}"), ("Hardware", str(result.hardware))])
        print()
        print_table([report.COLUMNS, *report.rows(result)])
        print(*report.remarks(result), "", sep="\n")
    if not result.engines:
        reasons = dict.fromkeys(each.reason for each in result.skipped if each.contender.backend)
        raise EngineError(f"There is no engine to time. {' '.join(reasons)}")
    if as_json:
        print_json(report.to_json(subject, result) | extras.to_json())
    else:
        print_table(report.engine_rows(result) + extras.rows())
    return 0


def _known_patches(names: list[str]) -> list[str]:
    """Returns the keys of `PATCHES` that are named in any letter case, in their usual order."""
    asked, known = {name.lower() for name in names}, {name.lower(): name for name in PATCHES}
    if unknown := asked - known.keys():
        raise EngineError(
            f"There is no patch {min(unknown)!r}.", remedy=f"Choose among: {', '.join(PATCHES)}."
        )
    return [name for key, name in known.items() if key in asked]
