"""Finds the pipeline that is calling a model, and the settings that `accelerate` was given for it.

Python looks `__call__` up on the class, so it cannot be wrapped for one pipeline, and a pipeline that
`from_pipe` makes shares its models without passing through `accelerate` at all. So the pipeline is read from
the call stack, which also leaves its class as it is.
"""

import inspect
import sys
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from ..._base.precision import Precision
from ..._runtime.step_cache.schedule import JobCache
from ..._store.store import Store
from .._server.control_cache import ControlCache
from .ip_adapter import ImagePromptCache
from .sampling import Sampling, reference_to


@dataclass(frozen=True)
class Settings:
    backend: str
    store: Store
    precision: Precision | None
    sampling: Sampling

    def exact(self, pipe: object) -> "Settings":
        """Leaves out the step cache and the precision, for a caller that asked for neither."""
        return Settings(self.backend, self.store, None, Sampling(pipe, None))


class Owners:
    """Weak references to the pipelines that share one model and went through `accelerate` or `restore`."""

    def __init__(self) -> None:
        self._entries: list[tuple[Callable[[], object], Settings | None]] = []
        """A restored pipeline has no settings."""

    def __contains__(self, pipe: object) -> bool:
        return pipe is not None and any(reference() is pipe for reference, _ in self._entries)

    def set(self, pipe: object, settings: Settings | None) -> None:
        if pipe in self and self.own_settings(pipe) is settings:
            return
        others = (x for x in self._entries if x[0]() is not None and x[0]() is not pipe)
        self._entries = [*others, (reference_to(pipe), settings)]

    def want_engines(self) -> bool:
        return any(settings and reference() is not None for reference, settings in self._entries)

    def own_settings(self, pipe: object) -> Settings | None:
        return next((settings for reference, settings in self._entries if reference() is pipe), None)

    def settings_for(self, pipe: object) -> Settings | None:
        """The settings for a call, or None after `restore`. `pipe` is None if no pipeline makes the call."""
        if pipe in self:
            return self.own_settings(pipe)
        given = [(reference(), settings) for reference, settings in self._entries if settings]
        given = [entry for entry in given if entry[0] is not None] or given[-1:]
        if not given:
            return None
        _, first = given[0]
        return first if pipe is None and len(given) == 1 else first.exact(pipe)


if TYPE_CHECKING:
    from .hooked import HookedModel

_LOCAL_NAME = "__sd_engines_job__"


@dataclass(eq=False)
class PipelineCall:
    """One call of a pipeline. It is kept among that call's local variables, so it ends with the call."""

    pipe: Any
    skips_layers: bool = False
    """Whether the call asks for SD3.5's skip-layer guidance."""
    has_begun: bool = False
    step_cache: JobCache = field(default_factory=JobCache)
    control_cache: ControlCache = field(default_factory=ControlCache)
    image_prompts: ImagePromptCache = field(default_factory=ImagePromptCache)
    wrapped_models: list["HookedModel"] = field(default_factory=list)
    """The models whose `forward` has been replaced since `accelerate`, so that calls may miss our hook."""


def current_pipeline_call(was_accelerated: Callable[[object], bool]) -> PipelineCall | None:
    """The innermost call of a pipeline on this thread. None if the model is being called directly."""
    pipeline_class = getattr(sys.modules.get("diffusers.pipelines.pipeline_utils"), "DiffusionPipeline", ())
    frame = inspect.currentframe()
    while frame := frame and frame.f_back:
        code = frame.f_code
        if code.co_name == "__call__" and code.co_argcount:
            variables = frame.f_locals
            caller = variables.get(code.co_varnames[0])
            if isinstance(caller, pipeline_class) or was_accelerated(caller):
                new = PipelineCall(caller, skips_layers=variables.get("skip_guidance_layers") is not None)
                job: PipelineCall = variables.setdefault(_LOCAL_NAME, new)
                return job
    return None
