"""Implements `sd-engines export`."""

import contextlib
import functools
import logging
from dataclasses import replace

import torch

from ..._base.device import named_device
from ..._base.errors import EngineError
from ..._base.presets import CUSTOM, Preset
from ..._base.profiles import COMMON_AXES, Profile
from ..._models.architecture import Role
from ..._models.denoiser import Conditioning
from ..._models.loading import read_components, read_model
from ..._models.loading.location import ModelLocation, local_path
from ..._models.lora import parse_lora, with_loras
from ..._models.model import Model
from ..._runtime.backends import BACKENDS
from ..._runtime.binding import Binding
from ..._runtime.export import export, export_for_gpu
from ..._runtime.listing import to_json, verdict, what_was_tried
from ..._runtime.request import Request
from ..._store.engine import Engine, WeightMode
from ..._store.store import Store
from ...trt_backend._build_log import LogFile
from ..terminal import print_json, shown_progress

_log = logging.getLogger(__name__)

_CHECK_FAILED = 1
_AXES = {"height": "height_px", "width": "width_px"}


def export_command(
    model: str,
    parts: list[str] | None,
    preset: str | None,
    backend: str,
    precision: str,
    weights: str,
    step_cache: str,
    loras: list[str] | None,
    device: str | None,
    gpu_arch: int | None,
    build_log: str | None,
    store: str | None,
    as_json: bool,
    **ranges: list[int] | None,
) -> int:
    engines = Store(store)
    request = Request.parse(
        engines, preset, backend=backend, precision=precision, weights=weights, step_cache=step_cache
    )
    if loras and request.precision and request.precision.is_quantised:
        request = replace(request, weights=WeightMode.BAKED)
    if loras and request.weights is not WeightMode.BAKED:
        raise EngineError(
            "--lora goes with --bake: a shared engine needs no export for a LoRA, as it takes any weights "
            "when it loads.",
            remedy="Leave out --lora, or add --bake for an engine that serves only this mix.",
        )
    if build_log is not None and backend == "ort":
        raise EngineError(
            "Only TensorRT has a build log.", remedy="Leave out --build-log, or use --backend trt."
        )
    log_file = None if build_log is None else LogFile(local_path(build_log))
    models = _read(ModelLocation.find(model), parts)
    main = models[0].architecture
    if request.weights is not WeightMode.INPUTS and not all(each.weights.have_values for each in models):
        raise EngineError(
            f"{model} has a config and no weights, and this engine would hold them.",
            remedy="Give a model with weights, or export a shared engine: leave out --bake and --refit.",
        )
    if loras:
        if main.role is not Role.DENOISER:
            title = "ControlNet" if main.role is Role.CONTROLNET else main.family
            raise EngineError(
                f"{model} is a {title}, and a LoRA changes a denoiser.", remedy="Leave out --lora."
            )
        models[0] = with_loras(models[0], list(map(parse_lora, loras)))
    changes = {_AXES.get(flag, flag): values for flag, values in ranges.items() if values}
    if "frames" in changes and not any(each.architecture.limits.is_video for each in models):
        raise EngineError(f"{main.family} makes no video.", remedy="Leave out --frames.")
    if request.schedule and not main.blocks:
        raise EngineError(f"There is no step cache for the {main.family}.", remedy="Leave out --step-cache.")
    requests = [_with_ranges(request, each, changes) for each in models]
    encode_prompts = None
    if request.precision and request.precision.is_quantised:
        mode = WeightMode.BAKED if weights == "baked" else WeightMode.INPUTS
        requests[1:] = (replace(each, precision=None, weights=mode) for each in requests[1:])
        encode_prompts = functools.partial(_encode_prompts, model)

    exported = []
    with log_file.recording() if log_file else contextlib.nullcontext():
        for each, request in zip(models, requests, strict=True):
            earlier = set(map(_identity, engines.engines()))
            with shown_progress() as progress:
                if gpu_arch is None:
                    binding = Binding(each, named_device(device), backend)
                    binding.encode_prompts = encode_prompts
                    engine = export(binding, engines, request, progress)
                    binding.unload()
                else:
                    engine = export_for_gpu(each, gpu_arch, engines, request, progress, encode_prompts)
            exported.append(engine)
            if not as_json:
                if _identity(engine) in earlier:
                    print(f"Reused engine {engine.id}, which was already in {engine.folder}")
                else:
                    print(f"Exported engine {engine.id} to {engine.folder}")
                print(f"It serves {_served_models(engine, each)}: {engine.recipe.profile}.")
                outcome = verdict(engine) if gpu_arch is None or engine.check else _deployment_note(engine)
                print(outcome + what_was_tried(engine))
    if as_json:
        print_json(list(map(to_json, exported)) if parts or len(exported) > 1 else to_json(exported[0]))
    if any(engine.status == "failed" for engine in exported):
        return _CHECK_FAILED
    if log_file:
        _require_written(log_file, exported[0])
    return 0


def _identity(engine: Engine) -> tuple[object, ...]:
    """Tells an engine from one that was built again under its id, as a stale or damaged one is."""
    with contextlib.suppress(OSError):
        return engine.id, *((engine.folder / file.name).stat().st_mtime_ns for file in engine.files)
    return ()


def _require_written(log_file: LogFile, engine: Engine) -> None:
    if log_file.error:
        cause, advice = log_file.error.strerror, "Free some space or name another file, then"
    elif log_file.is_written:
        return
    elif engine.recipe.backend == "trt":
        cause, advice = "the store had the engine already, so nothing was built", "To get a log,"
    else:
        raise EngineError(
            f"The export succeeded, but {log_file.path} was not written: ONNX Runtime built the engine, and "
            "only TensorRT has a build log.",
            remedy="Use --backend trt on an NVIDIA GPU, or --gpu-arch anywhere.",
        )
    raise EngineError(
        f"The export succeeded, but {log_file.path} was not written: {cause}.",
        remedy=f"{advice} export with an empty folder as --store, or after `sd-engines remove {engine.id}`.",
    )


def _read(source: ModelLocation, parts: list[str] | None) -> list[Model]:
    if parts is None:
        model = read_model(source, needs_values=False)
        if model.architecture.role is not Role.DENOISER or not model.architecture.limits.is_video:
            return [model]
    names = [role.value for role in Role]
    if unknown := [name for name in parts or () if name not in (*names, "all")]:
        raise EngineError(
            f"There is no part {unknown[0]!r}.", remedy=f"Use all, or some of: {', '.join(names)}."
        )
    return read_components(source, [role for role in Role if not parts or {"all", role.value} & set(parts)])


def _encode_prompts(model: str) -> list[Conditioning]:
    from ...hosts._diffusers.sampling import encode_prompts
    from ..generate.loading import load_pipeline
    from ..generate.source import PipelineSource

    try:
        source = PipelineSource.find(model)
        source.download()
        pipe = load_pipeline(source, torch.device("cpu"), torch.float32)
    except EngineError as error:
        _log.warning(
            "No text encoder loads, so calibration has random prompts and the engine may be less exact. To "
            "avoid that, export from the pipeline's folder or in a WebUI. %s",
            error.cause.rstrip("."),
        )
        return []
    return encode_prompts(pipe)


def _with_ranges(request: Request, model: Model, changes: dict[str, list[int]]) -> Request:
    if not changes:
        return request
    ranges = model.architecture.limits.profile_for(request.preset).to_json() | changes
    return replace(request, preset=Preset(CUSTOM, Profile.from_json(ranges, COMMON_AXES)))


def _served_models(engine: Engine, model: Model) -> str:
    if engine.recipe.weights is WeightMode.BAKED:
        return f"only the weights of {model.name}, which are baked in"
    if engine.recipe.storage:
        return f"the {engine.family} checkpoints that have this one's layers in the same 8-bit form"
    return f"every {engine.family}{' checkpoint' * (engine.role is Role.DENOISER)} of this architecture"


def _deployment_note(engine: Engine) -> str:
    recipe = engine.recipe
    return (
        f"It was built for {recipe.target} and has not run. Copy its folder into the store of a machine with "
        f"such a GPU and {BACKENDS[recipe.backend].title} {engine.backend_version}, "
        "where its first use checks it against PyTorch."
    )
