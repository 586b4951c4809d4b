"""Says in the infotext and on the console what ran each model, and which speed modes were dropped."""

from ..._base.errors import Fallback
from ..._runtime.dispatch import Served
from ..._runtime.router import NoRoute
from ..._runtime.step_cache.schedule import OFF
from .._server.report import (
    NEEDS_AN_ENGINE,
    NEEDS_THE_WHOLE_CALL,
    Console,
    ControlNetFallback,
    ServedByLayer,
    status_json,
)
from .components import CONTROLNET
from .infotext import Infotext
from .pass_modes import PassModes


class Reporter:
    def __init__(self) -> None:
        self.console = Console()
        self.infotext: Infotext | None = None
        """The record of the latest job."""

    def denoiser(self, outcome: Served | ServedByLayer | Fallback, modes: PassModes | None) -> None:
        """Reports what ran the denoiser's call, and which of the pass's `modes` that rules out."""
        self._note(outcome)
        if isinstance(outcome, Fallback):
            self.console.tell_fallback("the denoiser", outcome)
            self._no_speed_modes(modes, NEEDS_AN_ENGINE)
        elif isinstance(outcome, ServedByLayer):
            self.console.tell_by_layer("the denoiser", outcome)
            self._no_speed_modes(modes, NEEDS_THE_WHOLE_CALL)

    def controlnet(self, outcome: Served | Fallback) -> None:
        if isinstance(outcome, Fallback):
            named = naming_the_model(outcome, CONTROLNET.noun)
            outcome = ControlNetFallback(named.reason, is_routine=named.is_routine)
            self.console.tell_fallback("the ControlNet", outcome)
        self._note(outcome)

    def unquantised(self, reason: str) -> None:
        self.console.tell_unquantised(reason)
        if self.infotext is not None:
            self.infotext.note_unquantised(reason)

    def uncached(self, reason: str) -> None:
        self.console.tell_uncached(reason)
        if self.infotext is not None:
            self.infotext.note_uncached(reason)

    def status(self) -> dict[str, list[str]]:
        """The engines and fallbacks of the latest job, as far as it has run."""
        latest = self.infotext
        return status_json(latest.report, latest.decoder_report) if latest else status_json(None)

    def _note(self, outcome: Served | ServedByLayer | Fallback) -> None:
        if self.infotext is not None:
            self.infotext.note(outcome)
        if isinstance(outcome, Served) and outcome.substitution:
            self.console.tell(
                f"SD Engines runs engine {outcome.engine.id} in place of the chosen one, "
                f"because {outcome.substitution}."
            )

    def _no_speed_modes(self, modes: PassModes | None, reason: str) -> None:
        if modes and modes.chosen.step_cache_name != OFF:
            self.uncached(reason)
        if modes and (modes.unquantised or modes.precision):
            self.unquantised(modes.unquantised or reason)


def naming_the_model(fallback: Fallback, noun: str) -> Fallback:
    """Export Engine builds for the UNet unless it is told otherwise, so advice to export must say so."""
    if not isinstance(fallback, NoRoute):
        return fallback
    advice = fallback.reason.partition("; ")[2] or "export one"
    if "export" not in advice:
        return fallback
    return fallback.advising(f"{advice} (with Model set to {noun}, under Advanced)")
