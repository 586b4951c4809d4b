"""Export: build an engine, check it against PyTorch, and put it in the store."""

import math
from dataclasses import dataclass, replace

from ._backends import Backend, backend_names
from ._binding import Binding
from ._engine import Engine, File, Recipe, Unreadable
from ._errors import EngineError
from ._precision import Precision
from ._presets import CUSTOM, DEFAULT, Preset, find_preset
from ._profiles import PIXELS_PER_LATENT, CallShape, Profile
from ._progress import Progress
from ._router import MAX_ELEMENTS, batch_limit
from ._store import Store, is_intact
from ._unet.architecture import Architecture


@dataclass(frozen=True)
class Request:
    preset: Preset = DEFAULT
    backend: str = "auto"
    precision: Precision | None = None

    @classmethod
    def parse(
        cls,
        store: Store,
        preset: str | None = None,
        profile: object = None,
        backend: str = "auto",
        precision: str = "auto",
    ) -> "Request":
        """Checks what a user typed, before any model is read."""
        if preset is not None and profile is not None:
            raise EngineError("Both a preset and a profile were given. Give one of them.")
        if profile is not None:
            chosen = Preset(CUSTOM, Profile.from_json(profile))
        else:
            chosen = DEFAULT if preset is None else find_preset(store, preset)
        backend_names(backend)
        return cls(chosen, backend, Precision.parse(precision))


def export(
    binding: Binding, store: Store, request: Request, progress: Progress, check_at: CallShape | None = None
) -> Engine:
    """An engine that the store has already is only checked again. A failure leaves nothing behind."""
    architecture = binding.model.architecture
    backend = _backend(binding, request)
    recipe = _recipe(binding, backend, request)
    shape = check_at or recipe.profile.bounds.optimum
    batch = min(shape.unet_batch, recipe.profile.bounds.unet_batch.max, batch_limit(architecture, shape))
    shape = shape._replace(unet_batch=batch)

    old = store.find(recipe.id)
    if isinstance(old, Unreadable) and old.from_later_release:
        raise EngineError(f"The store has this engine already, as {old.id}. {old.problem}")
    if isinstance(old, Engine) and is_intact(old):
        engine = binding.checked(replace(old, preset=request.preset.name), shape, progress)
        progress.report(0.95, "Saving")
        store.update(engine)
        return engine

    with store.scratch() as scratch:
        folder = scratch / recipe.id
        folder.mkdir()
        backend.build(architecture, recipe, folder, progress)
        files = tuple(map(File.of, sorted(folder.iterdir())))
        engine = Engine(folder, recipe, architecture.family, request.preset.name, backend.version, files)
        engine = binding.checked(engine, shape, progress)
        progress.report(0.95, "Saving")
        if old is not None and store.find(old.id) == old:
            store.remove(old.id)
        return store.publish(engine)


def _backend(binding: Binding, request: Request) -> Backend:
    if request.backend == "auto":
        return binding.best_backend
    if request.backend not in binding.backends:
        raise EngineError(f"The back end {request.backend} does not work on {binding.device}. Use auto.")
    return binding.backends[request.backend]


def _recipe(binding: Binding, backend: Backend, request: Request) -> Recipe:
    architecture = binding.model.architecture
    precision = request.precision or binding.usual_precision
    if precision not in backend.precisions:
        raise EngineError(
            f"The back end {backend.name} cannot compute in {precision} on {backend.device}. "
            f"Use {' or '.join(map(str, backend.precisions))}."
        )
    profile = request.preset.profile_for(architecture.is_xl)
    _require_addressable(architecture, profile)
    return Recipe(
        architecture.key,
        "shared",
        profile,
        backend.name,
        backend.device,
        precision,
        binding.upsampling,
        backend.graph_version,
    )


def _require_addressable(architecture: Architecture, profile: Profile) -> None:
    """Larger batches are split, so only the smallest one has to fit at the largest size."""
    bounds = profile.bounds
    corner = CallShape(bounds.unet_batch.min, bounds.latent_height.max, bounds.latent_width.max, 1)
    if batch_limit(architecture, corner) < corner.unet_batch:
        side = math.isqrt(int(MAX_ELEMENTS / architecture.peak_channels / corner.unet_batch))
        side_px = side * PIXELS_PER_LATENT
        raise EngineError(
            f"At {corner.size} and a batch of {corner.unet_batch}, this UNet needs a tensor of over 2^31 "
            f"elements, which runtimes cannot address. Keep the profile within {side_px}x{side_px}."
        )
