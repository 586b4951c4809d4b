"""What each command of `sd-engines` does."""

import json

from ._bench import report
from ._bench.entrants import line_up, named
from ._bench.extras import Extras
from ._bench.host import DiffusersHost
from ._bench.measure import profile_for, race
from ._engine import Role, WeightMode
from ._errors import EngineError
from ._export import Request
from ._layouts import ARCHITECTURES, random_model
from ._listing import COLUMNS, to_json, to_row, verdict
from ._machine import named_device
from ._presets import CUSTOM, Preset
from ._reading import read_model
from ._staleness import entries_here
from ._store import Store
from ._terminal import print_json, print_table, shown_progress
from ._unet.architecture import UNetArchitecture


def list_command(store: str | None, as_json: bool) -> int:
    engines = Store(store)
    entries = entries_here(engines)
    if as_json:
        print_json(list(map(to_json, entries)))
    elif not entries:
        print(f"There are no engines in {engines.root}. Make one with `sd-engines export MODEL`.")
    else:
        print_table([COLUMNS, *map(to_row, entries)])
        for entry in entries:
            if entry.status != "ready":
                print(f"{entry.id}: {verdict(entry)}")
    return 0


def remove_command(engine_id: str, store: str | None, as_json: bool) -> int:
    Store(store).remove(engine_id)
    print(json.dumps({"removed": engine_id}) if as_json else f"Removed engine {engine_id}.")
    return 0


def inspect_command(model: str, store: str | None, as_json: bool) -> int:
    unet = read_model(model)
    architecture = unet.architecture
    engines = [
        engine.id
        for engine in Store(store).engines()
        if engine.recipe.architecture == architecture.key and unet.may_run(engine.recipe)
    ]
    facts = {
        "family": architecture.family,
        "architecture": architecture.key,
        "parameters": architecture.parameter_count,
        "tensors": len(architecture.weight_shapes),
        "in_channels": getattr(architecture, "in_channels", None),
        "out_channels": getattr(architecture, "out_channels", None),
        "context_width": getattr(architecture, "context_width", None),
        "y_width": getattr(architecture, "label_width", None),
        "engines": engines,
    }
    if as_json:
        print_json(facts)
    else:
        facts |= {"parameters": f"{architecture.parameter_count:,}", "engines": ", ".join(engines)}
        print_table([(name.replace("_", " "), str(value or "none")) for name, value in facts.items()])
    return 0


def bench_command(
    model: str | None,
    layout: str | None,
    size: tuple[int, int],
    frames: int | None,
    batch: int,
    rounds: int | None,
    contenders: list[str] | None,
    compile_mode: str | None,
    loras: int | None,
    switches: int,
    controlnet: bool,
    backend: str,
    precision: str,
    device: str | None,
    as_json: bool,
) -> int:
    preset = Preset(CUSTOM, profile_for(*size, batch, frames))
    request = Request.parse(Store(), backend=backend, precision=precision)
    entrants = named(contenders, backend) if contenders else None
    layout = layout or "sd15"
    if layout not in ARCHITECTURES:
        raise EngineError(f"There is no layout {layout!r}. Use one of: {', '.join(ARCHITECTURES)}.")
    unet = random_model(ARCHITECTURES[layout]) if model is None else read_model(model)
    architecture = unet.architecture
    if architecture.role is Role.CONTROLNET:
        raise EngineError(
            f"{model} is a ControlNet. Give a checkpoint, with --controlnet to time one beside it."
        )
    if architecture.role is Role.TEXT_ENCODER:
        raise EngineError(f"{model} is a text encoder. Give a pipeline; `export` times a text encoder.")
    if (loras or controlnet) and not isinstance(architecture, UNetArchitecture):
        raise EngineError(
            f"--loras and --controlnet are for UNets, not {architecture.family}. Leave them out."
        )
    shape = architecture.bounds(architecture.profile_for(preset)).optimum._replace(unet_batch=batch)
    if frames and not shape.frames:
        raise EngineError(f"{architecture.family} makes no video. Leave out --frames.")
    if (loras or controlnet) and entrants and all(x.weights in (None, WeightMode.BAKED) for x in entrants):
        raise EngineError("--loras and --controlnet need an engine that is not baked. Add one, such as ort.")

    with shown_progress() as progress:
        progress.report(0, "Reading the weights")
        host = DiffusersHost(unet, named_device(device), backend, request.precision)
        extras = Extras(host, loras, switches, controlnet)
        result = race(
            host.binding,
            progress,
            precision=request.precision,
            shape=shape,
            rounds=rounds,
            entrants=entrants or line_up(host.binding, backend),
            compile_mode=compile_mode,
            watch=host.watch,
            sequel=extras.measure,
        )
    subject = model or f"{layout} with random weights"
    if not as_json:
        print_table([("Model", f"{subject}, {report.setting(result)}"), ("Hardware", str(result.hardware))])
        print()
        print_table([report.COLUMNS, *report.rows(result)])
        print(*report.remarks(result), "", sep="\n")
    if not result.engines:
        reasons = dict.fromkeys(each.reason for each in result.skipped if each.entrant.backend)
        raise EngineError(f"There is no engine to time. {' '.join(reasons)}")
    if as_json:
        print_json(report.to_json(subject, result) | extras.to_json())
    else:
        print_table(report.engine_rows(result) + extras.rows())
    return 0
