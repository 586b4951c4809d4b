"""Implements `sd-engines inspect`."""

from typing import Any

from ..._models.architecture import Architecture
from ..._models.latent_dit import PIXELS_PER_PATCH, LatentDiT
from ..._models.loading import read_model
from ..._models.loading.components import Component, list_components
from ..._models.loading.location import ModelLocation
from ..._models.model import Misfit
from ..._store.store import Store
from ..._weights.report import LoadReport
from ..terminal import print_json, print_table


def inspect_command(model: str, store: str | None, as_json: bool) -> int:
    location = ModelLocation.find(model)
    try:
        found = read_model(location, needs_values=False)
    except Misfit as misfit:
        _show(location, misfit.architecture, misfit.report, [], as_json)
        raise
    architecture = found.architecture
    engines = [
        engine.id
        for engine in Store(store).engines()
        if engine.recipe.architecture == architecture.key and engine.recipe.fits_weights(found)
    ]
    _show(location, architecture, LoadReport.of(found.weights, architecture.weight_shapes), engines, as_json)
    return 0


def _show(
    location: ModelLocation, architecture: Architecture, report: LoadReport, engines: list[str], as_json: bool
) -> None:
    components = list_components(location, architecture, report)
    facts = {
        "family": architecture.family,
        "architecture": architecture.key,
        "parameters": architecture.parameter_count,
        "tensors": len(report.expected_in_source),
        "in_channels": _latent_channels(architecture, "in_channels"),
        "out_channels": _latent_channels(architecture, "out_channels"),
        "context_width": getattr(architecture, "context_width", None),
        "y_width": getattr(architecture, "label_width", None),
        "engines": engines,
    }
    if as_json:
        print_json(facts | {"parts": [each._asdict() for each in components]} | _faults_to_json(report))
        return
    facts |= {"parameters": f"{architecture.parameter_count:,}", "engines": ", ".join(engines)}
    print_table([(name.replace("_", " "), str(value or "none")) for name, value in facts.items()])
    print()
    print_table([("Part", "Parameters", "Tensors", "Stored as"), *map(_row, components)])
    for category, faults in report.faults().items():
        if faults:
            print(f"\n{len(faults)} {category}:", *faults, sep="\n  ")


def _latent_channels(architecture: Architecture, name: str) -> int | None:
    """A model that cuts its latent into patches itself knows the channels of a whole patch."""
    channels: int | None = getattr(architecture, name, None)
    return channels // PIXELS_PER_PATCH if channels and isinstance(architecture, LatentDiT) else channels


def _row(component: Component) -> tuple[str, ...]:
    return (
        component.name,
        f"{component.parameters:,}",
        str(component.tensors),
        ", ".join(component.types) or "a config alone",
    )


def _faults_to_json(report: LoadReport) -> dict[str, Any]:
    return {
        "mismatched": [
            {"name": name, "found": a, "expected": b} for name, (a, b) in report.mismatched.items()
        ],
        "missing": [{"name": name, "expected": shape} for name, shape in report.missing.items()],
        "unexpected": [{"name": name, "found": shape} for name, shape in report.unexpected.items()],
    }
