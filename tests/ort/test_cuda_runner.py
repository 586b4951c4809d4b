"""Running on CUDA. Tests that take `device` run on the stand-in, and on a GPU where there is one."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest
import torch

from sd_engines import EngineError
from sd_engines._base.device import used_bytes, with_index
from sd_engines._base.errors import OutOfMemory
from sd_engines._base.precision import Precision
from sd_engines._base.progress import Progress
from sd_engines._graphs.baking import write_baked
from sd_engines._models.architecture import GraphSpec, Upsampling
from sd_engines._models.denoiser import DenoiserCall
from sd_engines._models.loading import read_model
from sd_engines._runtime.binding import Binding
from sd_engines._runtime.cuda_stream import Stream
from sd_engines._runtime.export import export
from sd_engines._runtime.request import Request
from sd_engines._runtime.staleness import as_seen_on
from sd_engines._store.engine import GRAPH_VERSION
from sd_engines.ort_backend import _backend
from sd_engines.ort_backend._cuda_layers import CudaLayers
from sd_engines.ort_backend._cuda_runner import CudaRunner
from sd_engines.ort_backend._layers import FusedLayers
from tests.ort import standin
from tests.support import engines, models

CPU = torch.device("cpu")
UNTIL_CAPTURED = 3


def unet(seed=0):
    return models.shared(seed=seed, block_out_channels=(64, 64))


@pytest.fixture
def gpu(monkeypatch):
    return standin.install(monkeypatch)


@pytest.fixture(params=["stand-in", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    if request.param == "cuda":
        return with_index(torch.device("cuda"))
    request.getfixturevalue("gpu")
    return CPU


@pytest.fixture
def load(tmp_path):
    def load(device=CPU, precision=Precision.FP32, baked=False):
        model, path = read_model(unet().state_dict()), tmp_path / "model.onnx"
        layers = CudaLayers(model.architecture.weight_shapes, precision)
        graph = model.architecture.write(layers, GraphSpec(Upsampling.CROP_FIRST))
        if baked:
            write_baked(graph, model.weights, path, Progress())
        else:
            path.write_bytes(graph.SerializeToString())
        runner = CudaRunner(path, _backend.open_provider(device), is_tuned=True)
        runner.bind(model.weights)
        return runner

    return load


def check(runner, times=1, seed=0, limit=1e-4, **size):
    """Each call has other values, and no result is looked at before the last call has ended."""
    size = {"height": 4, "width": 4, "length": 5} | size
    (latent, timesteps, context, _), _ = models.example(unet(seed), **size)
    calls = [(latent + index, timesteps, context) for index in range(times)]
    results = [runner.run(DenoiserCall(*call).inputs())[0] for call in calls]
    for call, result in zip(calls, results, strict=True):
        assert models.error(result, unet(seed)(*call).sample) < limit


@pytest.mark.slow
@pytest.mark.parametrize("weights", ["inputs", "baked"])
def test_an_export_passes_its_check(weights, device, store):
    binding = Binding(read_model(unet().state_dict()), device, "ort")
    engine = export(binding, store, Request.parse(store, profile=engines.SMALL, weights=weights), Progress())
    assert (engine.check.passed, engine.recipe.graph_version) == (True, GRAPH_VERSION)
    check(binding.runner(engine), limit=1e-2)


def test_results_are_right_before_and_after_capture_on_any_thread(device, load):
    runner = load(device)
    with torch.inference_mode():
        check(runner)
    check(runner, UNTIL_CAPTURED + 1)
    with ThreadPoolExecutor(1) as pool:
        pool.submit(check, runner).result()


@pytest.mark.slow
def test_a_replay_survives_other_shapes_and_a_trim(device, load):
    runner = load(device)
    check(runner, UNTIL_CAPTURED)
    for other in ({"length": 9}, {"batch": 3}, {"height": 7}):
        check(runner, **other)
        check(runner)
    check(runner, UNTIL_CAPTURED)
    runner.trim()
    check(runner)


def test_no_graph_is_replayed_after_its_guidance_pairs_were_planned_again(device, load):
    runner = load(device)
    (latent, timesteps, context, _), _ = models.example(unet(), height=4, width=4, length=5)
    paired = latent[[0, 0]], timesteps[[0, 0]], context
    for call in (*[paired] * UNTIL_CAPTURED, (latent, timesteps, context), paired):
        assert models.error(runner.run(DenoiserCall(*call).inputs())[0], unet()(*call).sample) < 1e-4


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last], ids=["copied", "in place"])
def test_other_weights_and_moved_weights_reach_a_captured_run(layout, device, load):
    runner = load(device)
    check(runner, UNTIL_CAPTURED)
    live = models.build(seed=1, block_out_channels=(64, 64)).to(device, memory_format=layout)
    runner.bind(read_model(dict(live.named_parameters())).weights)
    check(runner, UNTIL_CAPTURED, seed=1)
    for parameter in live.parameters():
        old, parameter.data = parameter.data, parameter.data.clone()
        old.zero_()
    check(runner, seed=1)


def test_control_residuals_do_not_linger(device, load):
    runner = load(device)
    control = [torch.randn(2, 64, side, side) for side in (4, 4, 2, 2, 2)]
    arguments, expected = models.example(unet(), height=4, width=4, length=5, control=control)
    for _ in range(UNTIL_CAPTURED):
        assert models.error(runner.run(DenoiserCall(*arguments, tuple(control)).inputs())[0], expected) < 1e-4
    check(runner)


@pytest.mark.slow
def test_an_engine_of_the_first_graph_version_still_runs(device, store, monkeypatch):
    binding = Binding(read_model(unet().state_dict()), device, "ort")
    binding.best_backend.graph_version = 1
    monkeypatch.setattr(_backend, "CudaLayers", lambda *given: FusedLayers(*given, "cuda"))
    monkeypatch.setattr(Stream, "capture", lambda *_: pytest.fail("that graph is not safe to replay"))
    check(binding.runner(engines.export_small(store, binding, "fp32")), UNTIL_CAPTURED)


def test_steps_are_replayed_and_the_host_never_waits(gpu, load):
    runner = load()
    check(runner, UNTIL_CAPTURED + 1)
    assert (gpu.cuda.replays, gpu.cuda.host_waits) == (2, 0)


def test_the_set_of_graphs_is_bounded(gpu, load, monkeypatch):
    monkeypatch.setattr("sd_engines.ort_backend._cuda_session._MOST_GRAPHS", 2)
    runner = load()
    for length in (1, 2, 3):
        check(runner, UNTIL_CAPTURED, length=length)
    assert len(gpu.cuda.graphs) == 2


def test_a_capture_that_fails_is_done_without(gpu, load, caplog):
    gpu.cuda.can_capture = False
    runner = load()
    for length in (1, 2):
        check(runner, UNTIL_CAPTURED, length=length)
    assert caplog.text.count("could not record a CUDA graph") == 1


def test_two_passes_a_trim_and_a_lora_plan_nothing_again(gpu, load):
    runner = load()
    for seed in (0, 1):
        runner.bind(read_model(unet(seed).state_dict()).weights)
        check(runner, seed=seed)
        check(runner, UNTIL_CAPTURED, seed=seed, height=6)
        assert (gpu.arenas, len(gpu.cuda.graphs)) == (1, 1)
        runner.trim()
        assert (gpu.arenas, len(gpu.cuda.graphs)) == (0, 0)
    assert (gpu.opened, gpu.plans) == (2, 2)


def test_two_sizes_keep_their_graphs_where_memory_allows(gpu, load, monkeypatch):
    monkeypatch.setattr("sd_engines.ort_backend._cuda_runner.has_room_to_spare", lambda device, cells: True)
    runner = load()
    check(runner, UNTIL_CAPTURED), check(runner, UNTIL_CAPTURED, height=6)
    replays = gpu.cuda.replays
    check(runner), check(runner, height=6)
    assert gpu.cuda.replays == replays + 2


def test_torchs_cache_is_emptied_only_when_the_arena_has_to_be_made_again(gpu, load, monkeypatch):
    runner, emptied = load(), []
    check(runner)
    monkeypatch.setattr(torch.cuda, "empty_cache", lambda: emptied.append(gpu.arenas))
    check(runner), check(runner, length=9)
    assert emptied == []
    runner.trim()
    check(runner, 2)
    assert emptied == [0]


@pytest.mark.slow
@pytest.mark.parametrize(("baked", "most"), [(False, 4), (True, 1)])
def test_the_set_of_sessions_is_bounded_and_goes_with_the_weights(baked, most, gpu, load):
    runner = load(baked=baked)
    check(runner, UNTIL_CAPTURED)
    for batch in (1, 3, 4, 5, 2):
        check(runner, batch=batch)
    assert gpu.opened == most
    runner.unbind()
    assert not gpu.sessions
    runner.bind(read_model(unet().state_dict()).weights)
    check(runner)


def test_a_failed_run_leaves_room_and_a_runner_that_works(gpu, load):
    runner = load()
    check(runner)
    gpu.largest_batch = 2
    with pytest.raises(OutOfMemory):
        check(runner, batch=3)
    assert gpu.arenas == 0
    with pytest.raises(EngineError, match="invalid dimensions"):
        runner.run(DenoiserCall(torch.zeros(2, 3, 4, 4), torch.zeros(2), torch.zeros(2, 5, 24)).inputs())
    check(runner)


def test_only_derived_weights_count_as_copies(gpu, load):
    weights = read_model(unet().state_dict()).weights
    filters = {name for name, shape in weights.shapes.items() if shape[2:] == (3, 3)}
    runner = load()
    assert set(runner.copied(weights)) == filters
    reordered = models.build(block_out_channels=(64, 64)).to(memory_format=torch.channels_last)
    assert not runner.copied(read_model(reordered.state_dict()).weights)


@pytest.mark.field_case("With --device-id 1, everything happens on that GPU")
@pytest.mark.gpu
@pytest.mark.parametrize("index", range(max(1, torch.cuda.device_count())))
def test_each_gpu_captures_and_gives_its_memory_back(index, load, caplog):
    device = torch.device("cuda", index)
    runner = load(device, Precision.FP16)
    check(runner, UNTIL_CAPTURED + 1, limit=1e-2, height=64, width=64)
    assert "CUDA graph" not in caplog.text
    held = used_bytes(device)
    runner.trim()
    assert used_bytes(device) < held


@pytest.mark.slow
def test_an_engine_from_a_later_release_is_stale_and_is_built_again(gpu, store):
    binding = Binding(read_model(unet().state_dict()), CPU, "ort")
    backend, engine = binding.best_backend, engines.export_small(store, binding, "fp32")
    assert not as_seen_on(replace(engine, backend_version="1.18.0"), backend, CPU).stale
    store.update(later := replace(engine, backend_version="9.0.0"))
    assert "9.0.0 built it" in as_seen_on(later, backend, CPU).stale
    assert engines.export_small(store, binding, "fp32").backend_version == backend.version
