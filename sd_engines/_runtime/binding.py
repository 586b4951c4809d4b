"""A model on a device: its weights, its PyTorch reference, and the one runner that may hold memory."""

import itertools
import math
from collections.abc import Callable, Hashable
from dataclasses import replace

import torch

from .._base.device import has_own_memory, has_room_to_spare, torch_memory_errors, with_index
from .._base.errors import EngineError
from .._base.precision import FLOATS, Precision
from .._base.profiles import CallShape
from .._base.progress import Progress
from .._models.architecture import Upsampling
from .._models.call import Options
from .._models.model import Model
from .._models.storages import native_precision
from .._store.engine import Engine, WeightMode
from .._store.store import is_intact
from .._weights.quantised import values_of
from .backends import Backend, Runner, open_backends
from .parking import Parking
from .quantisation.conditioning import PromptEncoder
from .reference import Reference, eager_reference, library_module, library_reference, reference_dtype
from .self_check import Unchecked, compare
from .staleness import as_seen_on

MOST_COPIED = 0.3
"""The share of the weights that may be on a GPU twice."""

ReferenceFor = Callable[[Model, torch.device, Precision], Reference]
"""Gives a model's PyTorch reference, or raises `Unchecked` if there is no module to compare with."""


def from_its_library(model: Model, device: torch.device, precision: Precision) -> Reference:
    try:
        floats = model.architecture.gpu_precision(FLOATS) if precision.is_quantised else precision
        dtype = reference_dtype(device, floats)
        with torch_memory_errors():
            return library_reference(model.architecture, library_module(model, device, dtype))
    except EngineError as error:
        raise Unchecked(error.cause.rstrip(".")) from error


class Binding:
    """Holds a model's runner. It is not thread-safe, so its owner holds one lock over all its methods."""

    def __init__(
        self,
        model: Model,
        device: torch.device,
        backend: str = "auto",
        upsampling: Upsampling = Upsampling.CROP_FIRST,
        reference_for: ReferenceFor = from_its_library,
        parking: Parking | None = None,
    ) -> None:
        self.model = model
        self.device = with_index(device)
        self.upsampling = upsampling
        self.backends = {each.name: each for each in open_backends(backend, self.device)}
        self._native_precision = native_precision(model, self.precisions)
        self.reference_for = reference_for
        self.encode_prompts: PromptEncoder | None = None
        """The encoder of calibration prompts, which the owner sets if the model has a text encoder."""
        self._parking = parking
        self._runner: Runner | None = None
        self._is_bound = False
        self.holds_a_copy = False
        """Whether the runner has more of the weights on the GPU than may stay there beside PyTorch's."""
        self.loaded_key: Hashable = None

    @property
    def best_backend(self) -> Backend:
        return next(iter(self.backends.values()))

    @property
    def is_on_gpu(self) -> bool:
        """Whether the model is on a device that computes asynchronously, in memory of its own."""
        return has_own_memory(self.device)

    @property
    def precisions(self) -> list[Precision]:
        """The precisions in which any of the back ends can run this model."""
        offered = (backend.precisions_for(self.model.architecture) for backend in self.backends.values())
        return list(dict.fromkeys(itertools.chain.from_iterable(offered)))

    @property
    def usual_precision(self) -> Precision:
        if self.best_backend.device == "cpu":
            return Precision.FP32
        return self.model.architecture.gpu_precision(self.precisions)

    def precision_beside(self, dtype: torch.dtype) -> Precision:
        """Returns the precision that "auto" stands for beside a host that computes in `dtype`.

        On a GPU that is the host's own, if a back end has it and the model does not overflow it.
        """
        if self.default_precision.is_quantised:
            return self.default_precision
        overflows = dtype == torch.float16 and self.model.architecture.overflows_fp16
        if self.best_backend.device == "cpu" or overflows:
            return self.usual_precision
        return next((each for each in self.precisions if each.dtype == dtype), self.usual_precision)

    @property
    def default_precision(self) -> Precision:
        """The precision of "auto". It is INT8 only for a model that comes so, if a back end has that."""
        return self._native_precision or self.usual_precision

    def key(self, engine: Engine) -> Hashable:
        backend = self.backends.get(engine.recipe.backend)
        return (backend.name, backend.runner_key(engine)) if backend else engine.id

    def can_run(self, engine: Engine) -> bool:
        """Whether the engine is loaded with its weights, or else its files are intact."""
        return (self._is_bound and self.key(engine) == self.loaded_key) or is_intact(engine)

    def runner(self, engine: Engine) -> Runner:
        """Returns the engine's runner with the model's weights bound. Any other engine is unloaded first."""
        if not self.can_run(engine):
            raise EngineError(f"Engine {engine.id} is damaged or gone.", remedy="Export it again.")
        if self._runner is None or self.key(engine) != self.loaded_key:
            self.unload()
            self._runner = self.backends[engine.recipe.backend].load(engine)
            self.loaded_key = self.key(engine)
        if not self._is_bound:
            self._make_room(self._runner, engine.recipe.weights)
            self._runner.bind(self.model.weights)
            self._is_bound = True
        return self._runner

    def set_weights(self, model: Model) -> None:
        """Takes new weights, which are bound when an engine is next needed."""
        ours, theirs = self.model.architecture, model.architecture
        assert ours.key == theirs.key
        self.model, self._is_bound = replace(model), False  # with no fingerprint of earlier values
        self._native_precision = native_precision(model, self.precisions)

    def trim(self) -> None:
        if self._runner is not None:
            self._runner.trim()

    def pause(self, shape: CallShape) -> None:
        """Ends an image of this shape. Scratch memory and CUDA graphs stay, unless the VAE needs room."""
        images = math.ceil(shape.unet_batch / 2) if self.model.architecture.role.runs_every_step else 1
        if not has_room_to_spare(self.device, images * shape.cells):
            self.trim()

    def unbind(self) -> None:
        """Drops the engine's weights but keeps it loaded, and puts the host's back where they were."""
        if self._runner is not None:
            self._runner.unbind()
        self._is_bound = self.holds_a_copy = False
        if self._parking is not None:
            self._parking.bring_back()

    def return_weights(self) -> None:
        """Puts the host's weights back on the GPU, for PyTorch to run the model."""
        if self.holds_a_copy:
            self.unbind()

    def release_vram(self) -> None:
        """Frees the engine's VRAM, for PyTorch or the host. On a CPU, its packed weights stay."""
        if self.is_on_gpu:
            self.unbind()

    def unload(self) -> None:
        runner, self._runner, self.loaded_key = self._runner, None, None
        if runner is not None:
            runner.close()
        self.unbind()

    def as_seen_here(self, engine: Engine) -> Engine:
        backend = self.backends.get(engine.recipe.backend)
        return as_seen_on(engine, backend, self.device) if backend else engine

    def reference(self, precision: Precision, options: Options = ()) -> Reference:
        """Returns what an engine with these graph options is compared with."""
        eager = self.eager_reference(precision) if options else None
        return eager or self.reference_for(self.model, self.device, precision)

    def eager_reference(self, precision: Precision) -> Reference | None:
        with torch_memory_errors():
            dtype = reference_dtype(self.device, precision)
            return eager_reference(self.model, self.device, dtype, self.upsampling)

    def checked(self, engine: Engine, shape: CallShape, progress: Progress) -> Engine:
        """Returns the engine with a fresh self-check, or with the reason why there is none."""
        precision = engine.recipe.precision
        self.release_vram()
        try:
            check = compare(
                lambda: self.runner(engine),
                lambda: self.reference(precision, engine.recipe.options),
                lambda: self.pause(shape),
                self.model.architecture.example_with(engine.recipe.options, shape, self.device),
                precision,
                self.backends[engine.recipe.backend],
                progress,
            )
        except Unchecked as reason:
            return replace(self.as_seen_here(engine), unchecked_reason=str(reason))
        return replace(engine, check=check, unchecked_reason=None)

    def _make_room(self, runner: Runner, mode: WeightMode) -> None:
        if not self.is_on_gpu:
            return
        weights, parking = self.model.weights, self._parking
        if parking is not None and mode is WeightMode.INPUTS:
            parking.to_channels_last(values_of(weights.stored(name)) for name in runner.copied(weights))
        copied = runner.copied(weights)
        count = sum(math.prod(weights.shapes[name]) for name in copied)
        self.holds_a_copy = count > MOST_COPIED * self.model.architecture.parameter_count
        if parking is not None and self.holds_a_copy:
            parking.park(values_of(weights.stored(name)) for name in copied)
