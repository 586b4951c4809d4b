"""Export: build an engine, check it against PyTorch, and put it in the store."""

import contextlib
import math
from dataclasses import replace

import torch

from .._base.device import default_device
from .._base.errors import EngineError, UnknownEngine, joined_error
from .._base.precision import Precision
from .._base.presets import Preset
from .._base.profiles import PIXELS_PER_LATENT, CallShape, Profile
from .._base.progress import Progress
from .._models.architecture import LAYERWISE, Architecture, Role, Upsampling
from .._models.call import ModelCall
from .._models.limits import MAX_ELEMENTS
from .._models.model import Model
from .._models.storages import native_precision, storage_key
from .._store.engine import Engine, Recipe, WeightMode
from .._store.store import Store
from .._weights.fingerprint import Fingerprint
from .backends import BACKENDS, Backend, Builder, open_backends, open_builder
from .binding import Binding, from_its_library
from .capacity import require_capacity
from .quantisation.conditioning import PromptEncoder
from .quantisation.smoothquant import Quantiser
from .reference import Reference
from .request import Request
from .selection import Builds, Selection
from .step_cache.schedule import Schedule

_UNADDRESSABLE = "this model needs a tensor of over 2^31 elements, which runtimes cannot address"


def export(
    binding: Binding, store: Store, request: Request, progress: Progress, check_at: CallShape | None = None
) -> Engine:
    """Builds, checks and stores an engine, or checks a stored one again. A failure leaves nothing behind.

    Under "auto", an engine that cannot be built or run, is wrong, or is slower than PyTorch hands over to the
    next candidate. The best one is returned, and its `attempts` tell how each fared.
    """
    request = replace(request, precision=request.precision or binding.default_precision)
    recipes = candidates(binding, request)
    shape = _shape_to_check(binding.model.architecture, recipes[0].profile, check_at)

    def reference_for(_model: Model, _device: torch.device, precision: Precision) -> Reference:
        binding.release_vram()
        return binding.reference(precision, request.options)

    quantiser = Quantiser(binding.model, binding.device, reference_for, binding.encode_prompts)
    while True:
        store.tidy()
        with store.scratch() as scratch:
            selection = Selection(
                binding, store, Builds(quantiser, request, scratch), request.preset.name, shape
            )
            if engine := selection.best_of(recipes, progress):
                return engine


def export_for_gpu(
    model: Model,
    gpu_arch: int,
    store: Store,
    request: Request,
    progress: Progress,
    encode_prompts: PromptEncoder | None = None,
) -> Engine:
    """Builds an engine for a GPU that this machine need not have. It is checked where it first runs."""
    if request.backend == "ort":
        raise EngineError(
            "Only TensorRT builds for a named GPU.", remedy="Leave out --gpu-arch, or use --backend trt."
        )
    builder = open_builder(gpu_arch)
    offered = builder.precisions
    default = native_precision(model, offered) or model.architecture.gpu_precision(offered)
    request = replace(request, precision=request.precision or default)
    if obstacle := _obstacle(builder, model, request):
        raise obstacle
    recipe = _recipe(model, builder, request, Upsampling.CROP_FIRST)
    store.tidy()
    old = store.reusable(recipe.id, builder.version)
    if old and store.update(engine := replace(old, preset=request.preset.name)):
        return engine
    with store.scratch() as scratch:
        builds = Builds(
            Quantiser(model, default_device(), from_its_library, encode_prompts), request, scratch
        )
        builds.calibrate(recipe, progress)
        engine = builds.build(builder, recipe, progress)
        progress.report(0.95, "Saving")
        return store.publish(engine)


def build_unchecked(
    outline: Model,
    builder: Builder,
    store: Store,
    recipe: Recipe,
    preset: Preset,
    progress: Progress,
) -> None:
    """Builds and stores a shared engine from a model's outline. It is checked where it first runs."""
    store.tidy()
    if store.reusable(recipe.id, builder.version):
        return
    with store.scratch() as scratch:
        quantiser = Quantiser(outline, torch.device("cpu"), from_its_library, None)
        engine = Builds(quantiser, Request(preset), scratch).build(builder, recipe, progress)
        progress.report(0.95, "Saving")
        store.publish(replace(engine, is_automatic=True))


def rebuild(binding: Binding, store: Store, engine_id: str, progress: Progress) -> Engine:
    """Builds what a stale or damaged engine was, for this GPU and runtime."""
    old = store.described(engine_id)
    recipe = old.recipe
    if recipe.architecture != binding.model.architecture.key or not recipe.fits_weights(binding.model):
        made_from = old.baked_from or f"a checkpoint of its {old.family} architecture"
        raise EngineError(
            f"Engine {old.id} is for another model.", remedy=f"Select {made_from}, then rebuild it."
        )
    return export_successor(binding, store, old, progress)


def export_successor(
    binding: Binding,
    store: Store,
    old: Engine,
    progress: Progress,
    job: ModelCall | None = None,
    check_at: CallShape | None = None,
) -> Engine:
    """Exports an engine like `old`, and removes `old` once the new one has passed its check."""
    engine = export(binding, store, replace(Request.like(old), job=job), progress, check_at)
    if engine.id != old.id and engine.status != "failed":
        with contextlib.suppress(UnknownEngine):  # another process was quicker
            store.remove(old.id)
    return engine


def _able_backends(binding: Binding, request: Request) -> list[Backend]:
    if request.backend != "auto" and request.backend not in binding.backends:
        open_backends(request.backend, binding.device)  # says why it does not work
    asked = [each for name, each in binding.backends.items() if request.backend in ("auto", name)]
    obstacles = [_obstacle(backend, binding.model, request) for backend in asked]
    if all(obstacles):
        raise joined_error(list(filter(None, obstacles)))
    able = [backend for backend, obstacle in zip(asked, obstacles, strict=True) if not obstacle]
    return sorted(able, key=lambda backend: request.precision in BACKENDS[backend.name].weak_in)


def _obstacle(builder: Builder, model: Model, request: Request) -> EngineError | None:
    subject, place = f"The back end {builder.name} cannot", builder.target or builder.device
    if request.precision not in (offered := builder.precisions_for(model.architecture)):
        what = f" for {model.architecture.family}" if request.precision in builder.precisions else ""
        return EngineError(
            f"{subject} compute in {request.precision}{what} on {place}.",
            remedy=f"Use {' or '.join(offered)}.",
        )
    if request.weights not in builder.weight_modes:
        return EngineError(
            f"{subject} refit here: that takes TensorRT and the GPU itself.",
            remedy="Keep the weights as inputs.",
        )
    return None


def candidates(binding: Binding, request: Request) -> list[Recipe]:
    """Returns the recipes to try, with the one that is expected to be best first."""
    model, backends = binding.model, _able_backends(binding, request)
    first = _recipe(model, backends[0], request, binding.upsampling)
    require_capacity(binding, first.precision)
    may_refit = request.may_refit and request.backend == "auto" and model.architecture.role is Role.DENOISER
    may_refit &= LAYERWISE not in request.options  # PyTorch keeps its own weights beside that engine
    may_refit &= not (first.precision.is_quantised or first.storage)
    recipes = []
    for each in backends:
        recipe = replace(
            first, backend=each.name, device=each.device, graph_version=each.graph_version, target=each.target
        )
        recipes.append(recipe)
        if may_refit and recipe.weights is WeightMode.INPUTS and WeightMode.REFIT in each.weight_modes:
            recipes.append(replace(recipe, refit=True))
    return recipes


def _shape_to_check(architecture: Architecture, profile: Profile, wanted: CallShape | None) -> CallShape:
    shape = wanted or architecture.limits.bounds(profile).optimum
    if not (batch := min(shape.unet_batch, architecture.limits.largest_batch(profile, shape))):
        raise EngineError(f"At {shape.size}, {_UNADDRESSABLE}.", remedy="Use a smaller size.")
    return shape._replace(unet_batch=batch)


def _recipe(model: Model, builder: Builder, request: Request, upsampling: Upsampling) -> Recipe:
    assert request.precision is not None
    architecture, schedule = model.architecture, request.schedule
    architecture.require_options(request.options)
    is_baked = request.weights is WeightMode.BAKED
    if request.precision.is_quantised:
        if not architecture.blocks:
            raise EngineError(
                f"There are no {request.precision} engines for the {architecture.family}.",
                remedy="Choose another precision.",
            )
        if is_baked:  # so that turning a cache on needs no second calibration
            schedule = schedule or Schedule()
    profile = architecture.limits.profile_for(request.preset)
    _require_addressable(architecture, profile)
    recipe = Recipe(
        architecture.key,
        "baked" if is_baked else "shared",
        profile,
        builder.name,
        builder.device,
        request.precision,
        upsampling,
        builder.graph_version,
        builder.target,
        refit=request.weights is WeightMode.REFIT,
        fingerprint=Fingerprint(model.weights, request.precision.dtype).text if is_baked else None,
        cut=request.cut or (schedule.cut(architecture.blocks) if schedule else ()),
        options=request.options,
    )
    return (
        replace(recipe, storage=storage_key(model, recipe.precision))
        if recipe.takes_8_bit_weights
        else recipe
    )


def _require_addressable(architecture: Architecture, profile: Profile) -> None:
    """Raises unless the smallest batch is addressable at the largest size. Larger batches are split."""
    bounds = profile.bounds
    corner = CallShape(
        bounds.unet_batch.min, bounds.latent_height.max, bounds.latent_width.max, 1, bounds.frames.min
    )
    if architecture.limits.batch_limit(corner) < corner.unet_batch:
        side = math.isqrt(
            int(MAX_ELEMENTS / architecture.limits.peak_channels / corner.unet_batch / max(1, corner.frames))
        )
        side_px = side * PIXELS_PER_LATENT
        raise EngineError(
            f"At {corner.size} and a batch of {corner.unet_batch}, {_UNADDRESSABLE}.",
            remedy=f"Keep the profile within {side_px}x{side_px}.",
        )
