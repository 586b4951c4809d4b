"""Runs the unpatched layers of a patched model on an engine, within the host's own forward pass.

Nothing needs to be known of the patch. The host's `forward` runs as it would without us, with whatever lies
between the layers. Each layer that passes the audit by itself, at the moment when it is called, is run by its
own graph, and any other by PyTorch. So one engine serves every patch, wherever it sits.
"""

import contextlib
import functools
from abc import abstractmethod
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from ..._base.errors import EngineError, Fallback
from ..._base.profiles import CallShape
from ..._graphs.ports import Tensors
from ..._models.architecture import LAYERWISE
from ..._models.call import NamedCall, RunLayer
from ..._runtime.dispatch import Choice
from ..._runtime.on_demand import OnDemand
from ..._runtime.step_cache.schedule import Schedule
from ..._store.engine import Engine
from ..._store.store import Store
from .layer_watch import LayerWatch
from .live_module import LiveModule, Patches
from .report import ServedByLayer, fallback_for
from .server import ModuleServer
from .wrapping import StandIn

_LEAST_SHARE = 0.1
"""The share of a call's work below which the unpatched layers are not worth an engine."""
_GAVE_NAN = "the engine gave NaN for it, as when fp16 overflows"


class LayerCall(NamedTuple):
    """A call to a layer's `forward`, as its graph takes it."""

    inputs: Tensors
    finish: Callable[[torch.Tensor], object] = lambda result: result


class SeparableModule(LiveModule):
    """A patched module whose layers are audited one by one. Their names are the `separable_layers`."""

    may_park_weights = False  # PyTorch runs between the layers

    def audit(self) -> Patches:
        return Patches(frozenset({LAYERWISE}))

    @abstractmethod
    def layer(self, name: str) -> torch.nn.Module: ...

    @abstractmethod
    def audit_layer(self, name: str) -> None:
        """Raises `Fallback` if the layer has any patch, even one that a graph option reproduces."""

    @abstractmethod
    def watch_layer(self, name: str) -> LayerWatch:
        """The verdict on the layer holds until this watch sees a change."""

    @abstractmethod
    def layer_call(self, name: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> LayerCall:
        """Raises `Fallback` or `EngineError` for arguments that the graph does not reproduce."""


class _Verdict(NamedTuple):
    layer: torch.nn.Module
    watch: LayerWatch
    fault: str | None
    weights: Sequence[torch.Tensor]
    """Those of the layer's weights whose writes torch counts."""

    def writes(self) -> list[int]:
        return [x._version for x in self.weights]


class LayerServer(ModuleServer):
    """The second server of a module, for the calls that the first has refused as `Patched`."""

    live: SeparableModule

    def __init__(self, live: SeparableModule, store: Store, on_demand: OnDemand) -> None:
        super().__init__(live, store, on_demand)
        self.is_in_pass = False
        """Whether the host's forward pass is running within `serving`."""
        self._verdicts: dict[str, _Verdict] = {}
        self._refusals: dict[tuple[object, ...], str] = {}
        """The layers that the engine could not run in this job, by their names and their inputs' shapes."""
        self._has_read_in_job = self._has_overflowed = False

    def begin_job(self) -> None:
        super().begin_job()
        self._refusals.clear()
        self._has_read_in_job = False

    def release_weights(self) -> None:
        super().release_weights()
        self._verdicts.clear()  # their watches hold the parameters

    @contextlib.contextmanager
    def serving(self, shape: CallShape, cause: Fallback) -> Iterator[ServedByLayer]:
        """Has the engine run layers within the block, and yields the record that they fill in.

        Before the block, it raises `Fallback` if PyTorch must run them all. `cause` names the patch.
        """
        with self.errors_as_fallbacks():
            self.prepare()
            shares = self.binding.model.architecture.separable_layers
            verdicts = {name: self._verdict(name) for name in shares}
            if sum(share for name, share in shares.items() if not verdicts[name].fault) < _LEAST_SHARE:
                raise Fallback("too few of its layers are free of patches", is_routine=True)
        served = self.serve(lambda _: NamedCall({"rows": torch.empty(shape.unet_batch, 0)}, shape))
        assert served.run_layer is not None
        layers = {name: each.layer for name, each in verdicts.items()}
        record = ServedByLayer(
            served.engine, cause.reason, {x: type(each).__name__ for x, each in layers.items()}
        )
        one_pass = _Pass(self, served.engine, served.run_layer, record)
        with contextlib.ExitStack() as stack:
            stack.callback(setattr, self, "is_in_pass", False)
            self.is_in_pass = True
            for name, layer in layers.items():
                stack.enter_context(StandIn(layer, functools.partial(one_pass.run, name)))
            yield record
        one_pass.finish()
        if self._choice(None).only_faster and not _saves_time(served.engine, record.on_engine):
            self.suspend(Fallback("the layers that are free of patches measured no faster on their engine"))

    def _verdict(self, name: str) -> _Verdict:
        layer, known = self.live.layer(name), self._verdicts.get(name)
        if known is None or known.layer is not layer or known.watch.changed():
            try:
                self.live.audit_layer(name)
                fault = None
            except (EngineError, Fallback) as error:
                fault = Fallback.of(error).reason
            weights = [x for x in layer.parameters() if not x.is_inference()]
            known = self._verdicts[name] = _Verdict(layer, self.live.watch_layer(name), fault, weights)
        return known

    def _choice(self, schedule: Schedule | None) -> Choice:
        """An engine that the user has named is one for whole calls, and so is every quantised one."""
        choice = self.live.choice(self.binding)._replace(engine_id=None)
        if choice.precision.is_quantised:
            return choice._replace(precision=self.binding.usual_precision)
        return choice

    def _may_look_meanwhile(self) -> bool:
        return False


def _saves_time(engine: Engine, layers: Collection[str]) -> bool:
    """An engine that is faster as a whole may owe that to the very layers that a patch leaves to PyTorch."""
    saved = engine.check.seconds_saved if engine.check else {}
    return not (saved and layers) or sum(saved.get(name, 0) for name in layers) > 0


class _Pass:
    """One forward pass of the host's.

    A layer's NaN must be found at once for PyTorch to run that layer instead, and on a GPU that means waiting
    for it. So there, a job's later passes are checked only as a whole, unless the engine has ever overflowed.
    """

    def __init__(
        self, server: LayerServer, engine: Engine, run_layer: RunLayer, record: ServedByLayer
    ) -> None:
        self._server, self._run_layer, self._record = server, run_layer, record
        self._dtype = engine.recipe.precision.dtype
        self._may_defer = server.binding.is_on_gpu and server._has_read_in_job and not server._has_overflowed
        self._unread: list[torch.Tensor] = []
        self._verdicts = {name: (each, each.writes()) for name, each in server._verdicts.items()}

    def run(self, name: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> object | None:
        """Returns the layer's result, or None if PyTorch must run it."""
        try:
            result = self._on_engine(name, args, kwargs)
        except Exception as error:
            self._record.on_pytorch[name] = fallback_for(error).reason
            return None
        self._record.on_engine.add(name)
        return result

    def finish(self) -> None:
        self._server._has_read_in_job = True
        if self._unread and not torch.stack(self._unread).sum().isfinite():
            self._server._has_overflowed = self._record.gave_nan = True

    def _on_engine(self, name: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> object:
        server, (verdict, writes) = self._server, self._verdicts[name]
        if verdict.fault or verdict.watch.changed() or verdict.writes() != writes:
            raise Fallback(verdict.fault or "a patch changes it during the call")
        if torch.is_grad_enabled():
            raise Fallback("the call needs gradients, which engines do not compute")
        inputs, finish = server.live.layer_call(name, args, kwargs)
        key = name, *(x.shape for x in inputs.values())
        if refusal := server._refusals.get(key):
            raise Fallback(refusal)
        try:
            result = self._run_layer(name, inputs)
        except EngineError as error:
            server._refusals[key] = Fallback.of(error).reason
            raise
        total = result.sum(dtype=torch.float32)
        if self._may_defer and result.dtype == self._dtype:
            self._unread.append(total)
        elif not total.isfinite():
            server._has_overflowed = True
            raise Fallback(_GAVE_NAN)
        return finish(result)
