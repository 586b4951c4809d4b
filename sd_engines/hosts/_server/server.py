"""Runs a live module's calls on engines, and raises `Fallback` for those that PyTorch must run.

The server keeps an engine's weights in step with the module: it audits the module, notices every change to
its layers and weights, lends it to self-checks, exports engines on demand, and remembers what has failed.
"""

import contextlib
from collections.abc import Callable, Hashable, Iterator
from dataclasses import replace
from typing import NamedTuple

import torch

from ..._base.device import torch_memory_errors
from ..._base.errors import EngineError, Fallback, OutOfMemory, Patched, one_line
from ..._base.precision import Precision
from ..._base.profiles import CallShape
from ..._graphs.tiling import wrapped_axes
from ..._models.architecture import Architecture, Role
from ..._models.call import ModelCall, Options, Outputs
from ..._models.model import Model
from ..._runtime.dispatch import Choice, Dispatcher, Served
from ..._runtime.on_demand import OnDemand
from ..._runtime.parking import Parking
from ..._runtime.readback import ModuleChanged
from ..._runtime.reference import Reference
from ..._runtime.router import NoRoute
from ..._runtime.self_check import Unchecked
from ..._runtime.step_cache.schedule import Schedule, Step
from ..._store.engine import Cut
from ..._store.store import Store
from ..._weights.lazy import Weights
from .control_images import EncodedHints, taken_as_encoded
from .layer_watch import LayerWatch
from .live_module import LiveModule, Patches
from .report import fallback_for
from .value_watch import ValueWatch, WatchedBinding, any_true
from .weight_watch import WeightWatch

MakeCall = Callable[[Architecture], ModelCall]
"""Turns the arguments of the module's `forward` into an engine's inputs."""

_MOST_CHANGES_IN_A_JOB = 2


class _Kind(NamedTuple):
    """What calls have in common that one engine serves, or that fail alike."""

    shape: CallShape
    options: Options
    choice: Choice

    @classmethod
    def of(cls, call: ModelCall, choice: Choice) -> "_Kind":
        return cls(call.shape, call.options, choice)


@contextlib.contextmanager
def refusals_as_patched() -> Iterator[None]:
    try:
        yield
    except (EngineError, Fallback) as error:
        fallback = Fallback.of(error)
        raise Patched(
            fallback.reason, is_temporary=fallback.is_temporary, is_routine=fallback.is_routine
        ) from None


class ModuleServer:
    """Serves one module. It is not thread-safe: the host holds one lock over all of its methods."""

    def __init__(self, live: LiveModule, store: Store, on_demand: OnDemand) -> None:
        self.live, self.store, self.on_demand = live, store, on_demand
        self.hints = EncodedHints()
        self.is_being_checked = False
        """Whether the module's calls come from a self-check, so that no engine may serve them."""
        self._dispatcher: Dispatcher | None = None
        self._parking = Parking(live.device, self._moving_weights)
        self._layers: LayerWatch | None = None
        self._loras: Hashable = None
        self._audit_fallback: Fallback | None = None
        self._patches: Patches | None = None
        self._weights: WeightWatch | None = None
        self._sources = ValueWatch(tuple)
        self._needs_full_look = True
        """Whether the next call must compare every value that the engine has copied."""
        self._changes_in_job = 0
        self._served: set[_Kind] = set()
        """The kinds of call that an engine has run in this job, since the module last changed."""
        self._failed: dict[_Kind, Fallback] = {}
        self._suspension: Fallback | None = None
        self._cuts: dict[Schedule, Cut] = {}

    @property
    def is_open(self) -> bool:
        return self._dispatcher is not None

    @property
    def dispatcher(self) -> Dispatcher:
        """The first use reads the module, even one that fails its audit, since an export needs no more."""
        if self._dispatcher is None:
            self._set_weights(self.live.read())
        assert self._dispatcher is not None
        return self._dispatcher

    @property
    def binding(self) -> WatchedBinding:
        binding = self.dispatcher.binding
        assert isinstance(binding, WatchedBinding)
        return binding

    @property
    def options(self) -> Options:
        """The graph options without inputs that the latest audit asked for."""
        return tuple(sorted(self._patches.options)) if self._patches else ()

    @property
    def is_serving(self) -> bool:
        """Whether an engine has run in this job, and no change to the module has been seen since."""
        return bool(self._served)

    def begin_job(self) -> None:
        self.expect_changes()
        self._changes_in_job, self._suspension = 0, None
        self._served.clear()
        if self._audit_fallback and self._audit_fallback.is_temporary:
            self._layers = None
        self._forget_temporary_failures()

    def expect_changes(self) -> None:
        """Makes the next call look at the module as closely as a job's first call does."""
        self._needs_full_look = True
        self.hints.clear()

    def suspend(self, fallback: Fallback) -> None:
        """Leaves the module and its weights to PyTorch until the next job."""
        self.return_weights()
        self._suspension = fallback
        self._served.clear()

    def end_job(self) -> None:
        """Frees the engine's scratch memory if the next model, such as the VAE, may need the room."""
        self.hints.clear()
        if self._dispatcher:
            self._dispatcher.end_job()
        self._served.clear()
        self._forget_temporary_failures()

    def serve(
        self, make_call: MakeCall, schedule: Schedule | None = None, step: Step | None = None
    ) -> Served:
        """Raises nothing but `Fallback`. With a `schedule`, the call uses the step cache if it can."""
        if step and (refusal := step.refusal):
            return self.serve(make_call)._replace(cache_error=refusal)
        served = self._serve(make_call, schedule, step)
        if self._patches:
            self._patches.after_engine()
        return served

    def _serve(self, make_call: MakeCall, schedule: Schedule | None, step: Step | None) -> Served:
        with self.errors_as_fallbacks():
            if self._may_look_meanwhile():
                # On a GPU, looking for changes takes a good part of a step, so the engine starts first.
                with contextlib.suppress(
                    ModuleChanged, EngineError, Patched
                ):  # the code below deals with each
                    call, choice = self.call_from(make_call), self._choice(schedule)
                    if _Kind.of(call, choice) in self._served:
                        outcome = self.dispatcher.run(call, choice, self._look_for_changes, step)
                        if isinstance(outcome, Served):
                            return outcome
            self.prepare()
            return self._route_and_run(self.call_from(make_call), schedule, step)

    def prepare(self) -> None:
        """Gives the binding the module's current weights, or raises `Fallback` if no engine may run it."""
        live = self.live
        if self._suspension:
            raise Fallback.of(self._suspension)
        with self.errors_as_fallbacks():
            live.check_job()
            if self._layers_changed() or (live.derives_weights and self._weights_changed()):
                self._audit_and_read()
            if not (self._audit_fallback or live.derives_weights) and self._weights_changed():
                self._set_weights(self.binding.model)
            if self._audit_fallback:
                self._needs_full_look &= not live.derives_weights
                raise Fallback.of(self._audit_fallback)
            if self._needs_full_look or not self._served:
                live.check_devices([x for x in live.tensors() if not self._parking.holds(x)])
            self._needs_full_look = False

    def prepare_without_waiting(self) -> None:
        """Like `prepare`, but within a job on a GPU it looks only for the changes that the CPU can see."""
        if self._may_look_meanwhile():
            with contextlib.suppress(ModuleChanged):
                self._look_for_changes()
                return
        self.prepare()

    def return_weights(self) -> None:
        """Brings back to the GPU the tensors that were parked to make room for an engine's copy of them."""
        if self._dispatcher:
            self.binding.return_weights()

    def release_weights(self) -> None:
        """Drops every reference to the module's tensors, so that the host can move or replace them."""
        if self._dispatcher and self._weights:
            self.binding.release_vram()
            self.binding.set_weights(replace(self.binding.model, weights=Weights.gathered({})))
            self._dispatcher.begin_job()
        self._layers = self._weights = None
        self._parking.owners = []
        self._served.clear()

    def close(self) -> None:
        """Unloads the engine. The next call starts again from the module."""
        if self._dispatcher:
            self.binding.unload()
        self.release_weights()
        self._dispatcher = None
        self._cuts.clear()

    def _forget_temporary_failures(self) -> None:
        self._failed = {key: each for key, each in self._failed.items() if not each.is_temporary}
        if self._dispatcher:
            self._dispatcher.begin_job()

    def unpatched_call(self, make_call: MakeCall) -> ModelCall:
        """Makes a call without the graph options and inputs that the module's patches add."""
        with refusals_as_patched():
            return make_call(self.binding.model.architecture)

    def call_from(self, make_call: MakeCall) -> ModelCall:
        call = self.unpatched_call(make_call)
        architecture, patches = self.binding.model.architecture, self._patches
        with refusals_as_patched():
            return patches.extend(call.with_options(patches.options, {}), architecture) if patches else call

    def run_on_pytorch(self, call: ModelCall) -> Outputs:
        """Runs an `unpatched_call` on the module itself, when it is too late for the host to do so."""
        self.return_weights()
        run = self._on_pytorch(self.live.reference(self.binding.model.architecture).run)
        return [x.to(call.lead.device, call.lead.dtype) for x in run(self.call_from(lambda _: call))]

    def _route_and_run(self, call: ModelCall, schedule: Schedule | None, step: Step | None) -> Served:
        """Whatever stands against the step cache, the call still runs, exactly."""
        cache_error = None
        try:
            choice = self._choice(schedule)
        except EngineError as error:
            choice, cache_error = self._choice(None), error
        if choice.only_faster and self._changes_in_job > _MOST_CHANGES_IN_A_JOB:
            raise Fallback("the weights change or move from step to step, which is quicker on PyTorch")
        if (key := _Kind.of(call, choice)) not in self._failed:
            self._served.discard(key)
            try:
                outcome = self.on_demand.run(self.dispatcher, call, choice, step)
            except Exception as error:
                self.binding.unload() if isinstance(error, OutOfMemory) else self.binding.trim()
                self._remember(key, fallback_for(error))
            else:
                if isinstance(outcome, Served):
                    self._served.add(key)
                    return outcome._replace(cache_error=cache_error) if cache_error else outcome
                self._refused(key, outcome)
        raise Fallback.of(self._failed[key])

    def _refused(self, key: _Kind, refusal: NoRoute) -> None:
        if self.on_demand.exports_missing:
            self.binding.unload()  # a self-check may have loaded the engine
        self._remember(key, refusal)

    def _remember(self, key: _Kind, fallback: Fallback) -> None:
        """To try again at every step would only cost time, and at every job if each try is an export."""
        self._failed[key] = (
            fallback if self.on_demand.exports_missing else replace(fallback, is_temporary=True)
        )

    def _choice(self, schedule: Schedule | None) -> Choice:
        choice = self.live.choice(self.binding)
        if schedule is None:
            return choice
        if schedule not in self._cuts:
            self._cuts[schedule] = schedule.cut(self.binding.model.architecture.blocks)
        return choice._replace(cut=self._cuts[schedule])

    def _may_look_meanwhile(self) -> bool:
        """Nothing is read back after a ControlNet's later calls, so its full look must come first."""
        if not (self._served and self.binding.is_on_gpu):
            return False
        return not (self._needs_full_look and self.binding.model.architecture.role is Role.CONTROLNET)

    def _look_for_changes(self) -> list[torch.Tensor]:
        with contextlib.suppress(Fallback):
            self.live.check_job()
            if not self._layers_changed() and self._weights and not self._weights.is_marked():
                return self._weight_changes()
        raise ModuleChanged

    def _layers_changed(self) -> bool:
        return self._layers is None or self._loras != self.live.lora_state() or self._layers.changed()

    def _weights_changed(self) -> bool:
        return any_true(self._weight_changes())

    def _weight_changes(self) -> list[torch.Tensor]:
        """Boolean tensors, which stay on their devices."""
        if self._weights is None:
            return [torch.tensor(True)]
        if not self._needs_full_look:
            return self._weights.changes()
        copies = self.binding.value_changes() if self._dispatcher else []
        return [*self._weights.changes_since_last_job(), *self._sources.changes(), *copies]

    def _audit_and_read(self) -> None:
        live = self.live
        self._loras, self._audit_fallback = live.lora_state(), None
        self._served.clear()
        self.hints.clear()
        try:
            with refusals_as_patched():
                self._patches = live.audit()
            has_merged = live.merge_loras(self.return_weights)
            model = live.read()
            is_known = self._weights and self._weights.covers(live.tensors()) and self._is_bound_to(model)
            if has_merged or live.derives_weights or not is_known:
                self._set_weights(model)
        except (EngineError, Fallback) as error:
            self._audit_fallback = Fallback.of(error)
            if live.derives_weights:  # PyTorch needs the room that the merged weights take
                self.close()
                self._watch_weights()
        self._layers = live.watch_layers()

    def _is_bound_to(self, model: Model) -> bool:
        if self._dispatcher is None:
            return False
        return (self.binding.model.architecture.key, self.binding.device) == (
            model.architecture.key,
            self.live.device,
        )

    def _set_weights(self, model: Model) -> None:
        live = self.live
        if self._is_bound_to(model):
            self.binding.set_weights(model)
        else:
            self.close()
            self._parking = Parking(live.device, self._moving_weights)
            binding = WatchedBinding(
                model, live.device, self.on_demand.backend, live.upsampling, self._reference, self._parking
            )
            self._dispatcher = Dispatcher(binding, self.store)
            self.hints = EncodedHints(binding.is_on_gpu)
        tensors = self._watch_weights()
        self._parking.owners = tensors if live.may_park_weights else []
        if live.derives_weights:
            self.binding.trust_all_but(tensors)
        self._changes_in_job += not self._needs_full_look
        self._served.clear()
        self._failed.clear()
        self.hints.clear()

    def _watch_weights(self) -> list[torch.Tensor]:
        tensors, sources = self.live.tensors(), self.live.source_tensors()
        self._weights, self._sources = WeightWatch(tensors), ValueWatch(lambda: sources)
        return tensors

    @contextlib.contextmanager
    def _moving_weights(self) -> Iterator[None]:
        """Our own moves must not count as changes, and must not hide anyone else's."""
        has_changed = not self._weights or any_true(self._weights.changes_since_last_job())
        yield
        if self._weights and not has_changed:
            self._weights = WeightWatch(self._weights.tensors)

    def _reference(self, model: Model, _device: torch.device, precision: Precision) -> Reference:
        try:
            if not self.live.derives_weights:  # which have been read for this very call
                self.prepare()
        except Fallback as fallback:
            raise Unchecked(fallback.reason) from None
        if self._patches and (unpatched := self.binding.eager_reference(precision)):
            return unpatched
        plain = self.live.reference(model.architecture)
        return replace(
            plain, run=self._on_pytorch(plain.run), run_widened=self._on_pytorch(plain.run_widened)
        )

    def _on_pytorch(self, run: Callable[[ModelCall], Outputs]) -> Callable[[ModelCall], Outputs]:
        def checking(call: ModelCall) -> Outputs:
            tiles_alike = wrapped_axes(call.options) == wrapped_axes(self.options)
            if not tiles_alike or (self._patches and not call.options):
                raise Unchecked("the model has other patches than the engine's graph options")
            self.is_being_checked = True
            try:
                with torch_memory_errors(), taken_as_encoded(self.live.module):
                    return run(call)
            except (OutOfMemory, Unchecked):
                raise
            except (EngineError, RuntimeError) as error:
                raise Unchecked(f"PyTorch could not run the model ({one_line(error, 120)})") from error
            finally:
                self.is_being_checked = False

        return checking

    @contextlib.contextmanager
    def errors_as_fallbacks(self) -> Iterator[None]:
        try:
            yield
        except Fallback:
            raise
        except Exception as error:
            raise fallback_for(error) from None
