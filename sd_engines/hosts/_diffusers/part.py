"""One model of a pipeline. Each of its calls goes to an engine, or else to PyTorch with a reason."""

import contextlib
import logging
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from ..._architecture import Translation
from ..._binding import Binding
from ..._call import Call, Outputs
from ..._check import Unchecked
from ..._dispatch import Choice, Dispatcher, Served
from ..._engine import Role
from ..._errors import EngineError, NotFinite, OutOfMemory, one_line
from ..._families import Family
from ..._machine import has_own_memory, torch_memory_errors, with_index
from ..._model import Model
from ..._on_demand import run_or_export
from ..._parking import Reordering
from ..._precision import Precision
from ..._profiles import CallShape
from ..._reference import Reference, library_reference
from ..._router import Refusal
from ..._step_cache.schedule import Cut, Step
from ..._store import Store
from ..._unet.pipeline import in_its_channel_order
from .._hints import Hints, taken_as_encoded
from .._report import Report, as_reason
from . import loras
from .arguments import given_arguments, taken_by
from .audit import PipelineAudit
from .live import Snapshot
from .sampling import Sampling

_log = logging.getLogger(__name__)

Forward = Callable[..., Any]


@dataclass
class Team:
    """What the parts of one pipeline share."""

    backend: str
    store: Store
    precision: Precision | None
    sampling: Sampling
    parts: list["Part"] = field(default_factory=list)
    lock: contextlib.AbstractContextManager[object] = field(default_factory=threading.RLock)


class _Declined(Exception):
    def __init__(self, reason: str, is_routine: bool = False) -> None:
        self.reason = reason
        self.is_routine = is_routine
        """Nothing that a user would want to be warned of."""


class _Outdated(Exception):
    """The result of the call under way is not that of the module as it now is."""


class Part:
    def __init__(self, team: Team, component: torch.nn.Module, family: Family) -> None:
        self.module = component.get_submodule(family.part)
        self.role = family.role
        self.report = Report()
        """All that has run it so far."""
        self._team, self._component, self._family = team, component, family
        self._title = f"{type(component).__name__}{f'.{family.part}' if family.part else ''}"
        self._audit = PipelineAudit(component, family.part)
        self._hints = Hints()
        self._snapshot: Snapshot | None = None
        self._dispatcher: Dispatcher | None = None
        self._cut: Cut = ()
        self._refused: dict[CallShape, _Declined] = {}
        self._failed: dict[CallShape, _Declined] = {}
        """In this job. To try again at every step would only cost time."""
        self._last_served: CallShape | None = None
        """In this job, on the model as the snapshot has it."""
        self._is_being_checked = False

    def forward(self, original: Forward, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        with self._team.lock:
            if not self._is_being_checked and not self._team.sampling.is_encoding:
                for other in self._team.parts:
                    other._make_way_for(self)
                try:
                    return self._serve(original, given_arguments(self.module, args, kwargs))
                except _Declined as declined:
                    self._tell(declined.reason, declined.is_routine)
                except EngineError as error:
                    self._tell(as_reason(error))
                except Exception as error:  # our bug must not cost the user a picture
                    self._tell(_as_our_fault(error), error=error)
                finally:
                    if not self.role.runs_every_step:
                        self._end_job()
        return original(*args, **kwargs)

    def release(self) -> None:
        with self._team.lock:
            if self._dispatcher is not None:
                self._dispatcher.binding.unload()
            self._dispatcher = self._snapshot = None
            self._end_job()

    def _serve(self, original: Forward, arguments: dict[str, Any]) -> object:
        lora_scale = float(arguments.pop("scale", 1.0))
        if torch.is_grad_enabled():
            tensors = (*self.module.parameters(), *arguments.values())
            if any(isinstance(x, torch.Tensor) and x.requires_grad for x in tensors):
                reason = "the call needs gradients, which engines do not compute"
                raise _Declined(reason, is_routine=not self.role.runs_every_step)
        is_same_scale = self._snapshot is not None and self._snapshot.lora_scale == lora_scale
        if is_same_scale and self._last_served and has_own_memory(self._device):
            with contextlib.suppress(_Outdated, EngineError):  # the careful way below deals with either
                return self._run_again(arguments)
        if not self._snapshot or not is_same_scale or self._snapshot.is_outdated():
            self._snapshot = None  # its merged weights go first
            self._take(Snapshot(self._component, self._family, self._audit, original, lora_scale))
        with self._random_state_kept_on_failure():
            return self._run(arguments)

    def _take(self, snapshot: Snapshot) -> None:
        old = self._dispatcher and self._dispatcher.binding
        model = None if snapshot.obstacle else snapshot.model
        if (
            old
            and model
            and (old.model.architecture.key, old.device) == (model.architecture.key, self._device)
        ):
            old.set_weights(model)
        else:
            self.release()
            if model:
                backend, parking = (
                    self._team.backend,
                    Reordering(self._device, self._as_the_weights_were_made),
                )
                try:
                    binding = Binding(
                        model, self._device, backend, reference_for=self._reference, parking=parking
                    )
                    binding.encode_prompts = self._team.sampling.encode_prompts
                    self._cut = self._team.sampling.cut(model.architecture, self._title)
                    self._dispatcher = Dispatcher(binding, self._team.store)
                except EngineError as error:
                    snapshot.obstacle = as_reason(error)
        self._snapshot, self._last_served = snapshot, None
        self._hints.clear()
        self._refused.clear()
        self._failed.clear()

    def _run(self, arguments: Mapping[str, Any]) -> object:
        assert self._snapshot is not None
        if reason := self._snapshot.obstacle:
            raise _Declined(reason)
        assert self._dispatcher is not None
        call, finish = self._translate(self._dispatcher.binding.model, arguments)
        self._last_served = None
        outcome = self._refused.get(call.shape) or self._failed.get(call.shape)
        served = outcome or self._dispatch(self._dispatcher, call)
        if isinstance(served, _Declined):
            raise _Declined(served.reason, served.is_routine)  # a kept one would keep this frame's tensors
        self.report.add(served)
        self._last_served = call.shape
        return finish(served.outputs)

    def _run_again(self, arguments: Mapping[str, Any]) -> object:
        """On a GPU the look for changes would be a good part of a step, so it runs while the engine does."""
        assert self._dispatcher is not None
        dispatcher = self._dispatcher
        call, finish = self._translate(dispatcher.binding.model, arguments)
        if call.shape == self._last_served:
            choice = self._choice(dispatcher.binding)
            outcome = dispatcher.run(call, choice, self._look_for_changes, self._step_of(call))
            if isinstance(outcome, Served):
                return finish(outcome.outputs)
        raise _Outdated

    def _dispatch(self, dispatcher: Dispatcher, call: Call) -> Served | _Declined:
        binding = dispatcher.binding
        try:
            outcome = run_or_export(
                dispatcher,
                call,
                self._choice(binding),
                self._team.backend,
                self._log_stage,
                self._step_of(call),
            )
        except EngineError as error:
            binding.unload() if isinstance(error, OutOfMemory) else binding.trim()
            table = self._failed if isinstance(error, OutOfMemory | NotFinite) else self._refused
            return table.setdefault(call.shape, _Declined(as_reason(error)))
        except Exception as error:
            self._failed[call.shape] = _Declined(_as_our_fault(error))
            raise
        if isinstance(outcome, Served):
            return outcome
        binding.unload()  # a check may have loaded it
        return self._refused.setdefault(call.shape, self._worded(outcome))

    def _worded(self, refusal: Refusal) -> _Declined:
        if not (engine := refusal.slower) or not engine.check:
            return _Declined(refusal.reason)
        return _Declined(
            f"engine {engine.id} measured slower than PyTorch ({engine.check.speedup:.2f}x); "
            f'name its back end, "{engine.recipe.backend}", to use it anyway',
            is_routine=not self.role.runs_every_step,
        )

    def _translate(self, model: Model, given: Mapping[str, Any]) -> Translation:
        translate = model.architecture.translate
        arguments = taken_by(translate, given)
        if self.role is Role.CONTROLNET:
            hint = in_its_channel_order(self.module, arguments["controlnet_cond"])
            encoder = self.module.get_submodule("controlnet_cond_embedding")
            arguments["controlnet_cond"] = self._hints.encode(encoder, hint, like=arguments["sample"])
        return translate(self.module, **arguments)

    def _choice(self, binding: Binding) -> Choice:
        """On a GPU, the module's own precision where a back end has it."""
        dtype = (
            torch.float32 if binding.best_backend.device == "cpu" else next(self.module.parameters()).dtype
        )
        offered = (each for backend in binding.backends.values() for each in backend.precisions)
        usual = next((each for each in offered if each.dtype == dtype), Precision.FP16)
        wanted = self._team.precision
        if wanted and wanted.is_quantised and not binding.model.architecture.blocks:
            wanted = None
        return Choice(wanted or usual, only_faster=self._team.backend == "auto", cut=self._cut)

    def _step_of(self, call: Call) -> Step | None:
        return self._team.sampling.step(float(call.inputs()["timesteps"][0])) if self._cut else None

    @property
    def _device(self) -> torch.device:
        return with_index(next(self.module.parameters()).device)

    def _make_way_for(self, part: "Part") -> None:
        if self._dispatcher is None or part is self:
            return
        if self._dispatcher.binding.device != self._device:  # it has been offloaded
            self.release()
        elif not part.role.runs_every_step:
            self._end_job()

    def _end_job(self) -> None:
        if self._dispatcher is not None:
            self._dispatcher.binding.trim()
            self._dispatcher.begin_job()
        self._last_served = None
        self._hints.clear()
        self._failed.clear()

    def _look_for_changes(self) -> None:
        if not self._snapshot or self._snapshot.is_outdated():
            raise _Outdated

    def _reference(self, model: Model, _device: torch.device, _precision: Precision) -> Reference:
        assert self._snapshot is not None
        reference, lora_scale = library_reference(model.architecture, self.module), self._snapshot.lora_scale

        def on_pytorch(run: Callable[[Call], Outputs]) -> Callable[[Call], Outputs]:
            def checking(call: Call) -> Outputs:
                self._is_being_checked = True
                try:
                    with (
                        torch_memory_errors(),
                        taken_as_encoded(self.module),
                        loras.scaled(self.module, lora_scale),
                    ):
                        return run(call)
                except OutOfMemory:
                    raise
                except (EngineError, RuntimeError) as error:
                    raise Unchecked(f"PyTorch could not run the model ({one_line(error, 120)})") from error
                finally:
                    self._is_being_checked = False

            return checking

        return replace(
            reference, run=on_pytorch(reference.run), run_widened=on_pytorch(reference.run_widened)
        )

    def _as_the_weights_were_made(self) -> contextlib.AbstractContextManager[object]:
        return torch.inference_mode(next(self.module.parameters()).is_inference())

    @contextlib.contextmanager
    def _random_state_kept_on_failure(self) -> Iterator[None]:
        """A decoder's call may draw noise, which PyTorch must then draw again."""
        if self.role is not Role.VAE_DECODER:
            yield
            return
        device = self._device
        generator = (
            torch.cuda.default_generators[device.index] if device.type == "cuda" else torch.default_generator
        )
        state = generator.get_state()
        try:
            yield
        except Exception:
            generator.set_state(state)
            raise

    def _log_stage(self, stage: str) -> None:
        _log.info("SD Engines is exporting an engine for %s: %s", self._title, stage)

    def _tell(self, reason: str, is_routine: bool = False, error: Exception | None = None) -> None:
        if reason not in self.report.reasons:
            self.report.reasons.append(reason)
            level = logging.INFO if is_routine else logging.WARNING
            _log.log(level, "SD Engines runs %s on PyTorch, because %s.", self._title, reason, exc_info=error)


def _as_our_fault(error: Exception) -> str:
    return f"SD Engines failed ({type(error).__name__}: {one_line(error)})"
