"""What a user asks an export for."""

from dataclasses import dataclass

from .._base.errors import EngineError
from .._base.precision import Precision
from .._base.presets import CUSTOM, DEFAULT, Preset
from .._base.profiles import Profile
from .._models.architecture import Role
from .._models.call import ModelCall, Options
from .._store.engine import Cut, Engine, WeightMode
from .._store.presets import find_preset
from .._store.store import Store
from .backends import backend_names
from .step_cache.schedule import OFF, Schedule, Setting, parse_schedule

_MODELS = {"unet": Role.DENOISER, "controlnet": Role.CONTROLNET, "vae": Role.VAE_DECODER}


@dataclass(frozen=True)
class Request:
    preset: Preset = DEFAULT
    backend: str = "auto"
    precision: Precision | None = None
    weights: WeightMode = WeightMode.INPUTS
    role: Role = Role.DENOISER
    """The one of the selected checkpoint's models that a WebUI is to export."""
    loras: str = ""
    """The LoRAs that a WebUI is to bake in, as a prompt names them."""
    label: str | None = None
    """What a baked engine says it was baked from, if not the model's name."""
    schedule: Schedule | None = None
    """The step cache that the engine is cut for."""
    cut: Cut = ()
    """The cut of an earlier engine, which takes the place of a schedule."""
    options: Options = ()
    """The graph options to write into the engine."""
    job: ModelCall | None = None
    """The call that needs the engine. Without a text encoder, calibration uses this call's prompts."""
    may_refit: bool = False
    """Whether the back end "auto" may go on to a refit engine, because the user named no kind of weights."""

    @property
    def is_calibrated(self) -> bool:
        return bool(self.precision and self.precision.is_quantised) and self.weights is WeightMode.BAKED

    @classmethod
    def like(cls, engine: Engine) -> "Request":
        recipe = engine.recipe
        preset = Preset(engine.preset, recipe.profile)
        return cls(
            preset,
            recipe.backend,
            recipe.precision,
            recipe.weights,
            label=engine.baked_from,
            cut=recipe.cut,
            options=recipe.options,
        )

    @classmethod
    def parse(
        cls,
        store: Store,
        preset: str | None = None,
        profile: object = None,
        backend: str = "auto",
        precision: str = "auto",
        weights: str = "auto",
        model: str = "unet",
        loras: str = "",
        step_cache: Setting = OFF,
    ) -> "Request":
        """Checks what a user typed, before any model is read."""
        if preset is not None and profile is not None:
            raise EngineError("Both a preset and a profile were given.", remedy="Give one of them.")
        if profile is not None:
            chosen = Preset(CUSTOM, Profile.from_json(profile))
        else:
            chosen = DEFAULT if preset is None else find_preset(store, preset)
        backend_names(backend)
        mode, loras = WeightMode.parse("inputs" if weights == "auto" else weights), loras.strip()
        number_format, schedule = Precision.parse(precision), parse_schedule(step_cache)
        if number_format and number_format.is_quantised:
            if model != "unet" or mode is WeightMode.REFIT:
                raise EngineError(
                    f"An {number_format} engine is a denoiser whose weights are inputs or baked in.",
                    remedy="Use another precision.",
                )
            if loras:
                mode = WeightMode.BAKED
        if model not in _MODELS:
            raise EngineError(
                f"There is no model {model!r} to export.", remedy="Use unet or controlnet, or vae."
            )
        if model != "unet" and mode is not WeightMode.INPUTS:
            noun = "VAE" if model == "vae" else "ControlNet"
            raise EngineError(f"One {noun} engine serves every {noun}.", remedy="Keep its weights as inputs.")
        if loras and mode is not WeightMode.BAKED:
            raise EngineError(
                "LoRAs are named only to bake them in: any other engine takes a prompt's LoRAs as they come.",
                remedy="Have the weights baked in, or leave the LoRAs out.",
            )
        role, may_refit = _MODELS[model], weights == "auto"
        return cls(chosen, backend, number_format, mode, role, loras, schedule=schedule, may_refit=may_refit)
