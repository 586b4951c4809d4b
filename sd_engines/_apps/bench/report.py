"""A benchmark's result as JSON, and as the words and cells that the command line and the tab show."""

from dataclasses import asdict
from statistics import median
from typing import Any

from ..._runtime.listing import size_text
from .contenders import EAGER
from .result import Measurement, Result

COLUMNS = ("Rank", "Runs on", "Speed-up", "Lowest to highest", "One step", "Error", "Memory", "Build time")


def to_json(subject: str, result: Result) -> dict[str, Any]:
    """Gives a result in which an engine ran as JSON. The keys from `machine` on describe the first one."""
    return {
        "model": subject,
        "family": result.family,
        "hardware": asdict(result.hardware),
        "precision": result.precision.value,
        "size": result.shape.size,
        "unet_batch": result.shape.unet_batch,
        "context_length": result.shape.context_length,
        "steps": result.steps,
        "contenders": [_measurement_json(each, result) for each in result.measurements],
        "skipped": [each.to_json() for each in result.skipped],
        "goal": result.goal,
        "weight_bytes": result.weight_bytes,
        **_first_engine(result),
    }


def setting(result: Result) -> str:
    images = f", images of {result.steps} steps" * (result.steps > 1)
    return f"{result.shape.size}, UNet batch {result.shape.unet_batch}, {result.precision}{images}"


def rows(result: Result) -> list[tuple[str, ...]]:
    """Gives a row of `COLUMNS` for each contender, fastest first."""
    return [_row(rank, measurement) for rank, measurement in enumerate(result.ranked, 1)]


def remarks(result: Result) -> list[str]:
    lines = []
    if result.goal and (exact := [each for each in result.engines if not each.is_approximate]):
        best = max(exact, key=lambda measurement: measurement.speedup)
        outcome = "meets" if best.speedup >= result.goal else "misses"
        lines.append(f"Goal: {result.goal}x in fp16. The best engine {outcome} it, at {best.speedup:.2f}x.")
    for each in result.measurements if result.engines else ():
        first = result.engines[0]
        if each.exact_seconds or (each.is_approximate and not first.is_approximate):
            ours, theirs = each.contender.title, first.contender.title
            lead = "Timed against each other, " if each.exact_seconds else ""
            lines.append(f'{lead}"{ours}" runs at {each.over(first):.2f}x the speed of "{theirs}".')
    lines += (f"{each.contender.title}: {each.note}" for each in result.measurements if each.note)
    return lines + [f"{each.contender.title} did not run. {each.reason}" for each in result.skipped]


def engine_rows(result: Result) -> list[tuple[str, str]]:
    """Gives the rows that say what the first engine costs beside its time."""
    data = _first_engine(result)
    export = f"{data['export_seconds']:.1f} s, or {data['export_in_eager_steps']:.1f} eager steps"
    memory = [f"{data['memory_in_weights']:.2f}x the weights' {size_text(result.weight_bytes)}"]
    if peak := data["memory_in_weights_at_peak"]:
        memory.append(f"{peak:.2f}x at the peak")
    memory.append(f"{data['memory_in_weights_after_unload']:.2f}x after unloading")
    return [
        ("Engine", result.engines[0].contender.title),
        ("Export and check", export),
        ("Stored", size_text(data["store_bytes"])),
        ("Routing", f"{data['routing_seconds'] * 1000:.2f} ms a call"),
        ("Watch for patches", f"{data['watching_seconds'] * 1000:.2f} ms a call, in a WebUI only"),
        ("Checksum of copied weights", f"{data['checksum_seconds'] * 1000:.2f} ms an image"),
        ("Memory", "; ".join(memory)),
    ]


def _first_engine(result: Result) -> dict[str, Any]:
    first = result.engines[0]
    costs, export_seconds = first.costs, first.build_seconds
    assert costs is not None
    assert export_seconds is not None
    return {
        "machine": costs.machine,
        "error": first.error,
        "export_seconds": export_seconds,
        "export_in_eager_steps": export_seconds / median(first.eager_seconds),
        "store_bytes": costs.store_bytes,
        "routing_seconds": median(costs.routing_seconds),
        "watching_seconds": median(costs.watching_seconds),
        "checksum_seconds": costs.checksum_seconds,
        "memory_in_weights": 1 + costs.loaded_bytes / result.weight_bytes,
        "memory_in_weights_at_peak": costs.peak_bytes and 1 + costs.peak_bytes / result.weight_bytes,
        "memory_in_weights_after_unload": 1 + costs.unloaded_bytes / result.weight_bytes,
    }


def _measurement_json(measurement: Measurement, result: Result) -> dict[str, Any]:
    contender, costs = measurement.contender, measurement.costs
    return {
        "name": contender.name,
        "title": contender.title,
        "backend": contender.backend,
        "backend_version": costs and costs.engine.backend_version,
        "weights": contender.weights and contender.weights.value,
        "rank": 1 + result.ranked.index(measurement),
        "speedup": measurement.speedup,
        "over_first_engine": measurement.over(result.engines[0]),
        "seconds": measurement.seconds,
        "eager_seconds": measurement.eager_seconds,
        "error": measurement.error,
        "memory_bytes": measurement.memory_bytes,
        "build_seconds": measurement.build_seconds,
        "store_bytes": costs and costs.store_bytes,
        "note": measurement.note,
    }


def _row(rank: int, measurement: Measurement) -> tuple[str, ...]:
    speedups, build_seconds = measurement.speedups, measurement.build_seconds
    is_eager = measurement.contender == EAGER
    return (
        str(rank),
        measurement.contender.title,
        f"{measurement.speedup:.2f}x",
        "-" if is_eager else f"{min(speedups):.2f}x to {max(speedups):.2f}x",
        time_text(median(measurement.seconds)),
        "-" if is_eager or measurement.error is None else f"{measurement.error:.1e}",
        size_text(measurement.memory_bytes),
        "-" if build_seconds is None else f"{build_seconds:.1f} s",
    )


def time_text(seconds: float) -> str:
    return f"{seconds:.2f} s" if seconds >= 1 else f"{seconds * 1000:.1f} ms"
