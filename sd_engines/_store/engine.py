"""An engine as the store describes it: what was built, its files, and how it compared with PyTorch."""

import contextlib
import enum
import hashlib
import json
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

from packaging.version import InvalidVersion, Version

from .._base.errors import EngineError, on_one_line
from .._base.precision import Precision
from .._base.profiles import COMMON_AXES, CallShape, Profile
from .._models.architecture import Role, Upsampling
from .._models.call import Options
from .._models.model import Model
from .._models.storages import storage_key

Cut = tuple[int, ...]
"""The positions at which cached spans begin and end, in turn. A model's first block has position 1."""

FORMAT = 6
ID_LENGTH = 12
GRAPH_VERSION = 6

SINCE_FORMAT_2 = ("target", "refit", "fingerprint")


class WeightMode(str, enum.Enum):
    """The way in which an engine gets its weights."""

    INPUTS = "inputs"
    REFIT = "refit"
    BAKED = "baked"

    @classmethod
    def parse(cls, name: str) -> "WeightMode":
        try:
            return cls(name)
        except ValueError:
            raise EngineError(
                f"Weights cannot come as {name!r}.", remedy="Use inputs, refit or baked, or auto."
            ) from None


@dataclass(frozen=True)
class Recipe:
    """Everything that decides what gets built. Equal recipes are one engine."""

    architecture: str
    kind: str
    """Either "shared" or "baked". The name is a key of the manifest and goes into the id, so it stays."""
    profile: Profile
    backend: str
    device: str
    precision: Precision
    upsampling: Upsampling
    graph_version: int
    target: str | None = None
    """The GPU that the engine is compiled for."""
    refit: bool = False
    fingerprint: str | None = None
    """The hash of the weights that are baked in."""
    cut: Cut = ()
    """The positions at which the graph is cut into stages, for a step cache."""
    options: Options = ()
    """The graph options that are written into it. It serves only calls that have exactly these."""
    storage: str | None = None
    """The hash of the layers that it takes in 8 bits, if it is for models that are stored with those."""

    @property
    def weights(self) -> WeightMode:
        if self.fingerprint:
            return WeightMode.BAKED
        return WeightMode.REFIT if self.refit else WeightMode.INPUTS

    @property
    def traits(self) -> list[str]:
        """The words that set this engine apart in a list or a dropdown."""
        words = {"refit": self.refit, "for 8-bit weights": self.storage, "cacheable": self.cut}
        return [*(word for word, applies in words.items() if applies), *self.options]

    @property
    def is_calibrated(self) -> bool:
        return self.precision.is_quantised and self.weights is WeightMode.BAKED

    @property
    def takes_adapters(self) -> bool:
        return self.graph_version >= 3

    @property
    def takes_8_bit_weights(self) -> bool:
        """Whether its graph can have such inputs. If not, it runs a quantised model from copies in floats."""
        return self.weights is WeightMode.INPUTS and self.device != "directml" and self.graph_version >= 6

    def fits_weights(self, model: Model) -> bool:
        """Returns False if other weights are baked in, or the engine takes other layers in 8 bits."""
        if self.fingerprint:
            return model.has_fingerprint(self.fingerprint, self.precision.dtype)
        return not self.takes_8_bit_weights or self.storage == storage_key(model, self.precision)

    def to_json(self) -> dict[str, Any]:
        """Returns the fields that are in use. The others are left out, so older engines keep their ids."""
        optional = (*SINCE_FORMAT_2, "cut", "options", "storage")
        data = {name: value for name, value in asdict(self).items() if value or name not in optional}
        plain = {"precision": self.precision.value, "upsampling": self.upsampling.value}
        return data | plain | {"profile": self.profile.to_json()}

    @classmethod
    def from_json(cls, data: dict[str, Any]) -> "Recipe":
        return cls(
            str(data["architecture"]),
            str(data["kind"]),
            Profile.from_json(data["profile"], COMMON_AXES),
            str(data["backend"]),
            str(data["device"]),
            Precision(data["precision"]),
            Upsampling(data["upsampling"]),
            int(data["graph_version"]),
            _text(data.get("target")),
            bool(data.get("refit")),
            _text(data.get("fingerprint")),
            tuple(map(int, data.get("cut", ()))),
            tuple(map(str, data.get("options", ()))),
            _text(data.get("storage")),
        )

    @cached_property
    def id(self) -> str:
        return hashlib.sha256(json.dumps(self.to_json(), sort_keys=True).encode()).hexdigest()[:ID_LENGTH]


@dataclass(frozen=True)
class Check:
    """The result of an engine's self-check against PyTorch, valid only on the machine that ran it."""

    machine: str
    reference: str
    shape: CallShape
    error: float | None
    """The largest difference from fp32 PyTorch, as a share of its largest value. None for NaN."""
    error_limit: float | None
    """The largest error that passes. Earlier releases set none for a quantised engine."""
    engine_seconds: float
    pytorch_seconds: float
    seconds_saved: Mapping[str, float] = field(default_factory=dict, hash=False)
    """For a layerwise engine, how much less time each layer took on it than on PyTorch."""

    @property
    def passed(self) -> bool:
        return self.error is not None and (self.error_limit is None or self.error <= self.error_limit)

    @property
    def speedup(self) -> float:
        return self.pytorch_seconds / self.engine_seconds

    @property
    def error_text(self) -> str:
        return "NaN" if self.error is None else f"{self.error:.1e}"

    def to_json(self) -> dict[str, Any]:
        fields = {name: x for name, x in asdict(self).items() if x or name != "seconds_saved"}
        return fields | {"shape": self.shape.to_json(), "passed": self.passed, "speedup": self.speedup}


@dataclass(frozen=True)
class Attempt:
    """The outcome of one back end and weight mode that an export tried."""

    recipe: Recipe
    status: str
    """An engine's status, or "error" if it could not be built or run."""
    check: Check | None
    problem: str | None
    """The error's message, or why there is no check."""
    is_kept: bool


@dataclass(frozen=True)
class Loser:
    """A candidate that an export tried and did not keep. Its result holds only on that machine."""

    id: str
    machine: str
    status: str
    """The status of its `Attempt`."""


@dataclass(frozen=True)
class File:
    name: str
    size_bytes: int
    sha256: str

    @classmethod
    def of(cls, path: Path) -> "File":
        digest = hashlib.sha256()
        with path.open("rb") as file:
            while chunk := file.read(1 << 20):
                digest.update(chunk)
        return cls(path.name, path.stat().st_size, digest.hexdigest())


@dataclass(frozen=True)
class Engine:
    folder: Path
    recipe: Recipe
    family: str
    preset: str
    backend_version: str
    files: tuple[File, ...]
    check: Check | None = None
    unchecked_reason: str | None = None
    baked_from: str | None = None
    """The name of the checkpoint that is baked in, for display only."""
    stale: str | None = None
    """The reason why the engine cannot load on this machine. It is never stored."""
    role: Role = Role.DENOISER
    calibrated_on: str | None = None
    """A description of a quantised engine's calibration prompts, for display only."""
    is_automatic: bool = False
    """Whether a job had it built, and no user has exported it since."""
    losers: tuple[Loser, ...] = ()
    """The candidates that this engine was preferred to, so that they are not built again for nothing."""
    attempts: tuple[Attempt, ...] = field(default=(), compare=False)
    """Every attempt of the export that returned this engine, if it had a choice. They are never stored."""

    @property
    def id(self) -> str:
        return self.recipe.id

    @property
    def name(self) -> str:
        """What the engine is, as in "SD 1.x ControlNet, 256 to 4096 px". Two engines can share a name."""
        return on_one_line(", ".join(filter(None, [self.model_text, self.recipe.profile.size_text])))

    @property
    def label(self) -> str:
        """The engine's entry in a WebUI's "SD Unet" setting. Only the id at its end is read back."""
        recipe = self.recipe
        runtime = " ".join([recipe.backend.upper(), str(recipe.precision), *recipe.traits])
        return f"Engine: {self.name} ({self.preset}, {runtime}) [{self.id}]"

    @property
    def model_text(self) -> str:
        if self.recipe.weights is not WeightMode.BAKED:
            return self.family
        return f"{self.family} with {self.baked_from or 'weights'} baked in"

    @property
    def size_bytes(self) -> int:
        return sum(file.size_bytes for file in self.files)

    @property
    def status(self) -> str:
        if self.stale:
            return "stale"
        if self.check is None:
            return "unchecked"
        if not self.check.passed:
            return "failed"
        return "ready" if self.check.speedup >= 1 else "slower"

    @property
    def proven_speedup(self) -> float:
        """The measured speed-up, or zero unless the engine has passed its check."""
        return self.check.speedup if self.check and self.check.passed else 0

    def loads_on(self, backend_version: str) -> bool:
        """A plan needs the release that compiled it, and a graph for CUDA may use all of its kernels."""
        if self.recipe.target:
            return self.backend_version == backend_version
        if self.recipe.device == "cuda" and self.recipe.graph_version >= 6:
            with contextlib.suppress(InvalidVersion):
                return Version(self.backend_version).release[:2] <= Version(backend_version).release[:2]
        return True


@dataclass(frozen=True)
class Unreadable:
    """A folder in the store that should be an engine and cannot be used. It can still be deleted."""

    folder: Path
    cause: str
    remedy: str
    is_damaged: bool = True
    """Whether an export may replace the folder. If not, it may be whole, as a later release's engine is."""
    was: Engine | None = None
    """The engine that the manifest describes, if the manifest is whole."""

    @property
    def problem(self) -> str:
        return f"{self.cause} {self.remedy}"

    @property
    def id(self) -> str:
        return self.folder.name

    @property
    def status(self) -> str:
        return "unreadable"


def _text(value: object) -> str | None:
    return str(value) if value else None
