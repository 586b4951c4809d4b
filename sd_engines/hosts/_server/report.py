"""Tells the user what ran an image's calls and why, in its infotext and on the console."""

import functools
import logging
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from ..._base.errors import EngineError, Fallback, on_one_line
from ..._base.precision import Precision
from ..._runtime.dispatch import Served
from ..._runtime.step_cache.schedule import BUILT_IN, CUSTOM, OFF, VERSION, Schedule
from ..._store.engine import Engine
from .audit import IF_IDLE

_log = logging.getLogger(__name__)
_logged_bugs: set[str] = set()

ENGINE_FIELD = "Engine"
STEP_CACHE_FIELD = "Step cache"
HIRES_STEP_CACHE_FIELD = "Hires step cache"
SCHEDULE_FIELD = "Step cache schedule"
CACHE_VERSION_FIELD = "Step cache version"
PRECISION_FIELD = "Engine precision"
HIRES_PRECISION_FIELD = "Hires engine precision"
_NO_CACHE_FIELD = "Step cache fallback"
_NO_PRECISION_FIELD = "Engine precision fallback"
MODE_FIELDS = (
    STEP_CACHE_FIELD,
    HIRES_STEP_CACHE_FIELD,
    SCHEDULE_FIELD,
    CACHE_VERSION_FIELD,
    PRECISION_FIELD,
    HIRES_PRECISION_FIELD,
    _NO_CACHE_FIELD,
    _NO_PRECISION_FIELD,
)
EXACT = "exact"
NEEDS_AN_ENGINE = "it needs an engine, and PyTorch ran the denoiser"
NEEDS_THE_WHOLE_CALL = "it needs an engine for the whole call, and the denoiser ran layer by layer"


class LossyModes(NamedTuple):
    """The step cache and the quantised precision of one pass. An exact pass has neither."""

    schedule: Schedule | None = None
    precision: Precision | None = None

    @property
    def names(self) -> tuple[str, str]:
        return self.schedule.name if self.schedule else OFF, str(self.precision or EXACT)

    @property
    def phrase(self) -> str:
        """The words that follow an engine's name, starting with a space. It is empty for an exact pass."""
        precision = f" in {self.precision}" if self.precision else ""
        return precision + (f' with the step cache "{self.schedule.name}"' if self.schedule else "")


def mode_fields(first: LossyModes, hires: LossyModes | None = None) -> dict[str, str]:
    """Returns the infotext's fields. A hires pass has fields of its own only where it differs."""
    fields: dict[str, str] = {}
    hires = hires or first
    names = (STEP_CACHE_FIELD, HIRES_STEP_CACHE_FIELD), (PRECISION_FIELD, HIRES_PRECISION_FIELD)
    for (name, hires_name), value, hires_value in zip(names, first.names, hires.names, strict=True):
        if value != hires_value:
            fields |= {name: value, hires_name: hires_value}
        elif value not in (OFF, EXACT):
            fields[name] = value
    for schedule in (hires.schedule, first.schedule):
        if schedule and schedule.name == CUSTOM:
            fields[SCHEDULE_FIELD] = schedule.to_json()
        elif schedule and schedule.name in BUILT_IN:
            fields[CACHE_VERSION_FIELD] = str(VERSION)
    return fields


class ControlNetFallback(Fallback):
    """PyTorch runs a ControlNet, which says nothing about what runs the denoiser."""


class PartOnPytorch(NamedTuple):
    name: str
    reason: str


@dataclass
class ServedByLayer:
    """What ran in a forward pass that had a layerwise engine."""

    engine: Engine
    cause: str
    """Why no engine could run the whole call."""
    kinds: Mapping[str, str]
    """The class of every separable layer, by the layer's name."""
    on_engine: set[str] = field(default_factory=set)
    on_pytorch: dict[str, str] = field(default_factory=dict)
    """The reason for each layer that was called and that PyTorch ran."""
    gave_nan: bool = False

    def parts_on_pytorch(self) -> list[PartOnPytorch]:
        by_reason: dict[str, list[str]] = {}
        for layer, reason in self.on_pytorch.items():
            # The whole call's audit has recognised this extension, so its refusal says more.
            is_recognised = reason.endswith(IF_IDLE) and not self.cause.endswith(IF_IDLE)
            by_reason.setdefault(self.cause if is_recognised else reason, []).append(layer)
        parts = [PartOnPytorch(self._named(layers), reason) for reason, layers in by_reason.items()]
        return parts or [PartOnPytorch("the code between its layers", self.cause)]

    def _named(self, layers: Sequence[str]) -> str:
        """Lists the layers, and names their class in place of several that are all there are of it."""
        others = {kind for layer, kind in self.kinds.items() if layer not in layers}
        counts = Counter(self.kinds[layer] for layer in layers)
        whole = [kind for kind, count in counts.items() if count > 1 and kind not in others]
        *first, last = (
            *(f"every {kind}" for kind in whole),
            *(x for x in layers if self.kinds[x] not in whole),
        )
        return f"{', '.join(first)} and {last}" if first else last


Outcome = Served | ServedByLayer | Fallback


@dataclass
class Report:
    field_names: tuple[str, str] = (ENGINE_FIELD, "Engine fallback")
    """The names of the infotext's fields for the engines and for the reasons of fallbacks."""
    engines: dict[str, Engine] = field(default_factory=dict)
    reasons: list[str] = field(default_factory=list)
    controlnet_reasons: list[str] = field(default_factory=list)
    parts: list[PartOnPytorch] = field(default_factory=list)
    """What PyTorch ran of the calls whose other layers ran on a layerwise engine."""
    substitution: str | None = None
    """Why the engine that the user chose did not run, if another ran in its place."""
    modes: LossyModes = field(default_factory=LossyModes)
    hires_modes: LossyModes | None = None
    """None until a hires pass begins. From then on, calls are recorded here and not in `modes`."""
    uncached: str | None = None
    """Why the step cache that was asked for did not run."""
    unquantised: str | None = None
    """Why the precision that was asked for did not run."""

    def add(self, outcome: Outcome) -> bool:
        """Records a call's outcome, and returns whether that changed the report."""
        if isinstance(outcome, ServedByLayer):
            parts = [part for part in outcome.parts_on_pytorch() if part not in self.parts]
            is_new = bool(parts) or outcome.engine.id not in self.engines
            self.parts += parts
            self.engines[outcome.engine.id] = outcome.engine
            return is_new
        if isinstance(outcome, Served):
            is_new = self._add_modes(outcome) or outcome.engine.id not in self.engines
            self.engines[outcome.engine.id] = outcome.engine
            if outcome.substitution and not self.substitution:
                self.substitution, is_new = outcome.substitution, True
            return is_new
        reasons = self.controlnet_reasons if isinstance(outcome, ControlNetFallback) else self.reasons
        if is_new := outcome.reason not in reasons:
            reasons.append(outcome.reason)
        return is_new

    def fallbacks(self) -> list[str]:
        """Every reason why PyTorch ran. One that holds for only a part of the model names that part."""
        parts = (*self.parts, *(PartOnPytorch("the ControlNet", each) for each in self._controlnets_own()))
        return [*self.reasons, *(f"for {name} alone, {reason}" for name, reason in parts)]

    def infotext(self) -> dict[str, str]:
        fields = {
            self.field_names[0]: ", ".join(self.engines),
            self.field_names[1]: "; ".join(self.fallbacks()),
            **mode_fields(self.modes, self.hires_modes),
            _NO_CACHE_FIELD: self.uncached,
            _NO_PRECISION_FIELD: self.unquantised,
        }
        return {name: on_one_line(value) for name, value in fields.items() if value}

    def require_engines_alone(self) -> None:
        if (
            self.reasons
            or self.parts
            or self.uncached
            or self.unquantised
            or self.substitution
            or not self.engines
        ):
            outcome = self.summary() if self.infotext() else "has no engines"
            raise EngineError(
                f"There is nothing to compare: the denoiser {outcome}.", remedy="Mend that first."
            )

    def summary(self) -> str:
        """A phrase that starts with "ran", and any further sentences without the last full stop."""
        sentences = [self._denoisers_summary()]
        sentences += (f"PyTorch ran {name}, because {reason}" for name, reason in self.parts)
        if self.substitution:
            sentences.append(f"Another engine than the chosen one ran, because {self.substitution}")
        if reasons := self._controlnets_own():
            sentences.append(f"Its ControlNet ran on PyTorch, because {'; '.join(reasons)}")
        return ". ".join(sentences)

    def _controlnets_own(self) -> list[str]:
        return [reason for reason in self.controlnet_reasons if reason not in self.reasons]

    def _denoisers_summary(self) -> str:
        """A phrase that starts with "ran"."""
        engines = " and ".join(dict.fromkeys(f'engine "{engine.name}"' for engine in self.engines.values()))
        engines += self._modes_phrase()
        reasons = "; ".join(self.reasons)
        if not reasons:
            return f"ran on {engines or 'PyTorch'}"
        if not self.engines:
            return (
                f"ran on PyTorch{' and without the step cache' if self.uncached else ''}, because {reasons}"
            )
        return f"ran partly on {engines} and partly on PyTorch, because {reasons}"

    def _add_modes(self, served: Served) -> bool:
        old, precision = self.hires_modes or self.modes, served.engine.recipe.precision
        new = LossyModes(
            served.schedule or old.schedule, precision if precision.is_quantised else old.precision
        )
        if self.hires_modes is None:
            self.modes = new
        else:
            self.hires_modes = new
        return new != old

    def _modes_phrase(self) -> str:
        first, hires = self.modes, self.hires_modes or self.modes
        phrase = first.phrase
        if hires.phrase != phrase:
            one, other = (each.phrase or " exactly" for each in (first, hires))
            phrase = f",{one} in the first pass and{other} in the hires pass"
        lost = []
        if self.uncached and not (first.schedule and hires.schedule):
            lost.append(f" without the step cache, because {self.uncached}")
        if self.unquantised:
            lost.append(f" without the chosen precision, because {self.unquantised}")
        return phrase + ("," if phrase and lost else "") + ", and".join(lost)


def status_json(denoiser: Report | None, vae: Report | None = None) -> dict[str, list[str]]:
    """The answer of `GET /sd-engines/v1/status` in every host. `denoiser` is None before the first job."""
    denoiser, vae = denoiser or Report(), vae or Report()
    fallbacks = [*denoiser.fallbacks(), *(f"for the VAE alone, {reason}" for reason in vae.fallbacks())]
    return {"engines": [*denoiser.engines, *vae.engines], "fallbacks": list(map(on_one_line, fallbacks))}


class Console:
    """Logs each message once."""

    def __init__(self) -> None:
        self._log_once = functools.lru_cache(maxsize=256)(_log.log)

    def tell(self, message: str, level: int = logging.WARNING) -> None:
        self._log_once(level, "%s", on_one_line(message))

    def tell_fallback(self, subject: str, fallback: Fallback, drops_cache: bool = False) -> None:
        where = "on PyTorch and without the step cache" if drops_cache else "on PyTorch"
        level = logging.INFO if fallback.is_routine else logging.WARNING
        self.tell(f"SD Engines runs {subject} {where}, because {fallback}.", level)

    def tell_by_layer(self, subject: str, served: ServedByLayer) -> None:
        for name, reason in served.parts_on_pytorch():
            self.tell(f"SD Engines runs {subject} layer by layer, and {name} on PyTorch, because {reason}.")
        if served.gave_nan:
            self.tell(
                f"Engine {served.engine.id} gave NaN. Generate again: PyTorch will run the layers that do."
            )

    def tell_uncached(self, reason: str, subject: str = "") -> None:
        self.tell(f"SD Engines runs {subject and f'{subject} '}without the step cache, because {reason}.")

    def tell_unquantised(self, reason: str) -> None:
        self.tell(f"SD Engines runs without the chosen precision, because {reason}.")

    def tell_export(self, subject: str, stage: str) -> None:
        _log.info("SD Engines is exporting an engine for %s: %s", subject, stage)


def fallback_for(error: Exception) -> Fallback:
    """A bug of ours must not cost the user an image, so it becomes a fallback too, and is logged once."""
    fallback = Fallback.of(error)
    if not isinstance(error, EngineError | Fallback) and fallback.reason not in _logged_bugs:
        _logged_bugs.add(fallback.reason)
        _log.error("SD Engines failed, and PyTorch takes over.", exc_info=error)
    return fallback
