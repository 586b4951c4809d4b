"""Times what other extensions use: the module traced for ONNX Runtime, or converted by OpenVINO.

Both get fixed shapes, which is to their advantage.
"""

import tempfile
import warnings
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from ..._base.device import timed, torch_memory_errors
from ..._base.errors import EngineError, one_line
from ..._base.progress import Progress
from ..._models.call import ModelCall, Outputs
from ..._runtime.reference import Reference
from .contenders import OPENVINO, OPENVINO_DEFAULT, TRACED, Contender
from .harness import Harness, settled_bytes
from .result import Measurement

_Run = Callable[[list[Any]], Sequence[Any]]
"""Runs a converted model, on NumPy arrays."""


class _Flat(torch.nn.Module):
    """Takes a call's tensors as arguments, in the order of `ModelCall.map`."""

    def __init__(self, reference: Reference, call: ModelCall) -> None:
        super().__init__()
        self.module, self._run, self._call = reference.module, reference.run, call
        self.example: list[torch.Tensor] = []
        call.map(self._noted)

    def forward(self, *tensors: torch.Tensor) -> tuple[torch.Tensor, ...]:
        given = iter(tensors)
        return tuple(self._run(self._call.map(lambda _: next(given))))

    def _noted(self, x: torch.Tensor) -> torch.Tensor:
        self.example.append(x.contiguous())
        return x


def measure_traced(
    contender: Contender, harness: Harness, reference: Reference, call: ModelCall, progress: Progress
) -> Measurement:
    device, flat = harness.binding.device, _Flat(reference, call).eval()
    if device.type != "cpu":
        raise EngineError("It runs on the CPU only.", remedy="Leave it out, or use --device cpu.")
    converters: dict[Contender, Callable[[_Flat, Path], tuple[_Run, str]]] = {
        TRACED: _traced,
        OPENVINO: _openvino_in_fp32,
        OPENVINO_DEFAULT: _openvino,
    }
    progress.report(0, "Tracing")
    before = settled_bytes(device)

    def measure_in(folder: Path) -> Measurement:
        """Times the converted model. The session ends here, since Windows cannot delete mapped files."""
        try:
            with torch_memory_errors():
                (run, note), build_seconds = timed(lambda: converters[contender](flat, folder), device)
        except ModuleNotFoundError as error:
            raise EngineError(
                "It needs a package that is missing.", remedy=f"Run `pip install {error.name}`."
            ) from error
        except EngineError:
            raise
        except Exception as error:  # tracers fail in every way
            raise EngineError(f"Tracing failed ({one_line(error, 200)}).", remedy="Leave it out.") from error
        arrays = [x.numpy() for x in flat.example]

        def step() -> Outputs:
            return list(map(torch.from_numpy, run(arrays)))

        return replace(harness.run(contender, step, before, progress), build_seconds=build_seconds, note=note)

    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder, warnings.catch_warnings():
        warnings.simplefilter("ignore")  # a tracer warns of every Python branch
        return measure_in(Path(folder))


def trace_to_onnx(
    module: torch.nn.Module, example: dict[str, torch.Tensor], path: Path, **options: Any
) -> None:
    """Exports a module with the TorchScript exporter, as the other extensions do."""
    if torch.__version__ >= "2.5":  # Newer releases choose another exporter by default.
        options["dynamo"] = False
    arguments = tuple(example.values())
    torch.onnx.export(module, arguments, str(path), input_names=list(example), opset_version=17, **options)


def _traced(flat: _Flat, folder: Path) -> tuple[_Run, str]:
    import onnxruntime

    example, path = {f"input.{index}": x for index, x in enumerate(flat.example)}, folder / "model.onnx"
    trace_to_onnx(flat, example, path)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    options.add_session_config_entry("session.force_spinning_stop", "1")  # or it would slow the eager steps
    session = onnxruntime.InferenceSession(str(path), options, providers=["CPUExecutionProvider"])
    note = f"ONNX Runtime {onnxruntime.__version__}, with all its optimisations."
    return lambda arrays: session.run(None, dict(zip(example, arrays, strict=True))), note


def _openvino_in_fp32(flat: _Flat, folder: Path) -> tuple[_Run, str]:
    threads = {"INFERENCE_NUM_THREADS": torch.get_num_threads(), "ENABLE_HYPER_THREADING": True}
    return _openvino(flat, folder, threads | {"INFERENCE_PRECISION_HINT": "f32"})


def _openvino(flat: _Flat, _folder: Path, settings: dict[str, Any] | None = None) -> tuple[_Run, str]:
    """Without settings, OpenVINO chooses its threads, and computes in bf16 where the processor has that."""
    import openvino

    shapes = [tuple(x.shape) for x in flat.example]
    model = openvino.convert_model(flat, example_input=tuple(flat.example), input=shapes)
    compiled = openvino.compile_model(model, "CPU", settings)
    precision = compiled.get_property("INFERENCE_PRECISION_HINT").get_type_name()
    threads = compiled.get_property("INFERENCE_NUM_THREADS")
    note = (
        f"Release {openvino.__version__.partition('-')[0]}, in {precision}, with a thread count of {threads}."
    )
    return lambda arrays: compiled(arrays).to_tuple(), note
