"""What each command of `sd-engines` does."""

import json
from dataclasses import replace

import torch

from ._backends import BACKENDS
from ._bench import report
from ._bench.entrants import line_up, named
from ._bench.extras import Extras
from ._bench.host import DiffusersHost
from ._bench.measure import profile_for, race
from ._binding import Binding
from ._engine import Engine, WeightMode
from ._errors import EngineError
from ._export import Request, export, export_for_gpu
from ._listing import COLUMNS, to_json, to_row, verdict
from ._lora import parse_lora, with_loras
from ._machine import default_device, with_index
from ._presets import CUSTOM, Preset
from ._profiles import Profile
from ._staleness import entries_here
from ._store import Store
from ._terminal import print_json, print_table, shown_progress
from ._unet.layouts import LAYOUTS, random_model
from ._unet.model import Model, read_model

_CHECK_FAILED = 1


def export_command(
    model: str,
    preset: str | None,
    backend: str,
    precision: str,
    weights: str,
    loras: list[str] | None,
    device: str | None,
    gpu_arch: int | None,
    store: str | None,
    as_json: bool,
    **ranges: list[int] | None,
) -> int:
    engines = Store(store)
    request = Request.parse(engines, preset, backend=backend, precision=precision, weights=weights)
    if loras and request.weights is not WeightMode.BAKED:
        raise EngineError(
            "--lora goes with --bake: a shared engine needs no export for a LoRA, as it takes any weights "
            "when it loads. Leave out --lora, or add --bake for an engine that serves only this mix."
        )
    unet = read_model(model)
    if loras and unet.architecture.is_controlnet:
        raise EngineError(f"{model} is a ControlNet, and a LoRA changes a UNet. Leave out --lora.")
    unet = with_loras(unet, list(map(parse_lora, loras or ())))
    axes = {"batch": "batch", "height": "height_px", "width": "width_px", "tokens": "tokens"}
    if changes := {axes[flag]: values for flag, values in ranges.items() if values}:
        base = request.preset.profile_for(unet.architecture.is_xl)
        request = replace(request, preset=Preset(CUSTOM, Profile.from_json(base.to_json() | changes)))

    with shown_progress() as progress:
        if gpu_arch is None:
            engine = export(Binding(unet, _device(device), backend), engines, request, progress)
        else:
            engine = export_for_gpu(unet, gpu_arch, engines, request, progress)
    if as_json:
        print_json(to_json(engine))
    else:
        print(f"Exported engine {engine.id} to {engine.folder}")
        print(f"It serves {_whom_it_serves(engine, unet)}: {engine.recipe.profile}.")
        print(verdict(engine) if gpu_arch is None or engine.check else _where_it_runs(engine))
    return _CHECK_FAILED if engine.status == "failed" else 0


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
        "in_channels": architecture.in_channels,
        "out_channels": architecture.out_channels,
        "context_width": architecture.context_width,
        "y_width": architecture.label_width,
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
    shape = profile_for(*size, batch).bounds.optimum._replace(unet_batch=batch)
    request = Request.parse(Store(), backend=backend, precision=precision)
    entrants = named(contenders, backend) if contenders else None
    layout = layout or "sd15"
    if layout not in LAYOUTS:
        raise EngineError(f"There is no layout {layout!r}. Use one of: {', '.join(LAYOUTS)}.")
    unet = random_model(LAYOUTS[layout].architecture()) if model is None else read_model(model)
    if unet.architecture.is_controlnet:
        raise EngineError(
            f"{model} is a ControlNet. Give a checkpoint, with --controlnet to time one beside it."
        )
    if (loras or controlnet) and entrants and all(x.weights in (None, WeightMode.BAKED) for x in entrants):
        raise EngineError("--loras and --controlnet need an engine that is not baked. Add one, such as ort.")

    with shown_progress() as progress:
        progress.report(0, "Reading the weights")
        host = DiffusersHost(unet, _device(device), backend, request.precision)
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


def _device(name: str | None) -> torch.device:
    try:
        device = default_device() if name is None else torch.device(name)
    except RuntimeError:
        raise EngineError(f"There is no device {name!r}. Use cpu, cuda or cuda:N.") from None
    if device.type == "cuda" and (device.index or 0) >= (count := torch.cuda.device_count()):
        raise EngineError(f"torch sees {count} CUDA devices, so {name} is not there. Use --device cpu.")
    return with_index(device)


def _whom_it_serves(engine: Engine, model: Model) -> str:
    if engine.recipe.weights is WeightMode.BAKED:
        return f"only the weights of {model.name}, which are baked in"
    return f"every {engine.family}{'' if engine.is_controlnet else ' checkpoint'} of this architecture"


def _where_it_runs(engine: Engine) -> str:
    recipe = engine.recipe
    return (
        f"It was built for {recipe.target} and has not run. Copy its folder into the store of a machine with "
        f"such a GPU and {BACKENDS[recipe.backend].title} {engine.backend_version}, "
        "where its first use checks it against PyTorch."
    )
