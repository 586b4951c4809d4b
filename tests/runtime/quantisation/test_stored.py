"""Models that come in 8 bits, against their makers' reference code."""

import onnx
import pytest
import torch

import sd_engines
from sd_engines import EngineError
from sd_engines._apps.cli import main
from sd_engines._graphs.device_weights import DeviceWeights
from sd_engines._graphs.ports import Ports
from sd_engines._models.loading import read_model
from tests.support import dits, models, quantised
from tests.support.quantised import answer, arguments, as_json, rms

LAYER = "transformer_blocks.0.attn.to_q"


def saved(folder, form, where="tensors", **options):
    module = quantised.transformer()
    return module, quantised.save(folder, module, *quantised.quantise(module, form, **options), where)


def copied_share(engine, model):
    ports = Ports(onnx.load(engine.folder / "model.onnx")).weights
    return (
        DeviceWeights(ports, model.weights, torch.device("cpu")).copy_bytes()
        / model.architecture.parameter_count
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    ("form", "where", "layer"),
    [
        ("convrot", "tensors", "1.ff.net.2"),
        ("convrot-64", "header", "1.attn.to_v"),
        ("int8", "tensors", "1.ff.net.0.proj"),
    ],
)
def test_an_int8_layer_gives_its_makers_result(form, where, layer, store, tmp_path, engine_runs):
    """One layer at a time, since a value that rounds the other way changes all later ones."""
    module, folder = saved(tmp_path / "model", form, where, is_wanted=lambda name: name.endswith(layer))
    unet = sd_engines.load_unet(folder, store=store.root)
    for given in (arguments(), arguments(3, 4, 2)):
        expected, in_floats = answer(module, *given), answer(quantised.transformer(), *given)
        assert rms(unet(*given), expected) < 0.1 * rms(in_floats, expected)
    assert engine_runs


@pytest.mark.slow
def test_a_model_in_int8_runs_in_place_and_as_exactly_as_its_makers_run_it(store, tmp_path, engine_runs):
    module, folder = saved(tmp_path / "model", "convrot")
    exact, result = (
        answer(quantised.transformer(), *arguments()),
        sd_engines.load_unet(folder, store=store.root)(*arguments()),
    )
    assert rms(result, exact) == pytest.approx(rms(answer(module, *arguments()), exact), rel=0.1)
    (engine,) = store.engines()
    assert (str(engine.recipe.precision), engine.recipe.kind, bool(engine_runs)) == ("int8", "shared", True)
    assert copied_share(engine, read_model(folder)) < 0.01


@pytest.mark.slow
@pytest.mark.parametrize("layout", ["tensors", "header", "scale_weight", "bytes"])
def test_scaled_fp8_is_exact_and_in_place(layout, store, tmp_path, engine_runs):
    module = quantised.transformer()
    tensors, layers = quantised.quantise(module, "fp8")
    tensors[f"{LAYER}.input_scale"] = torch.tensor(0.5)
    if layout == "scale_weight":
        renamed = {"weight_scale": "scale_weight", "input_scale": "scale_input"}
        tensors = {
            f"{x}.{renamed.get(y, y)}": v for k, v in tensors.items() for x, _, y in [k.rpartition(".")]
        }
        tensors["scaled_fp8"] = torch.zeros(0, dtype=torch.float8_e4m3fn)
    if layout == "bytes":
        tensors |= {f"{name}.weight": tensors[f"{name}.weight"].view(torch.uint8) for name in layers}
    folder = quantised.save(tmp_path / "model", module, tensors, layers, layout.replace("bytes", "tensors"))
    result = sd_engines.load_unet(folder, store=store.root)(*arguments())
    assert models.error(result, answer(module, *arguments())) < 1e-4
    (engine,) = store.engines()
    assert (str(engine.recipe.precision), bool(engine_runs)) == ("fp32", True)
    assert copied_share(engine, read_model(folder)) < 0.01


@pytest.mark.slow
def test_an_exact_engine_undoes_the_rotation(store, tmp_path):
    module, folder = saved(tmp_path / "model", "convrot")
    for layer in module.modules():
        if hasattr(getattr(layer, "weight", None), "_qdata"):
            layer.weight = torch.nn.Parameter(layer.weight.dequantize(), requires_grad=False)
    result = sd_engines.load_unet(folder, store=store.root, precision="fp32")(*arguments())
    assert models.error(result, answer(module, *arguments())) < 1e-4


@pytest.mark.slow
def test_an_engine_serves_only_models_with_its_own_8_bit_layers(store, tmp_path):
    module, folder = saved(tmp_path / "all", "fp8")
    other, fewer = saved(tmp_path / "fewer", "fp8", is_wanted=lambda name: ".attn." in name)
    plain = quantised.transformer()
    plain.save_pretrained(tmp_path / "plain")
    unet = sd_engines.load_unet(folder, store=store.root)
    for reference, source in (
        (module, folder),
        (other, fewer),
        (plain, tmp_path / "plain"),
        (module, folder),
    ):
        unet.set_weights(source)
        assert models.error(unet(*arguments()), answer(reference, *arguments())) < 1e-4
    assert len(store.engines()) == 3


@pytest.mark.slow
@pytest.mark.parametrize(("form", "size"), [("convrot", 4e-5), ("fp8", 24e-5)])
def test_a_weak_lora_survives_the_rounding_and_needs_no_export(form, size, store, tmp_path):
    """Each changes a weight by about a tenth of the step between its 8-bit values."""
    _, folder = saved(tmp_path / "model", form)
    noise = torch.Generator().manual_seed(0)
    down, up = torch.randn(4, 256, generator=noise), torch.randn(256, 4, generator=noise) * size
    lora = {f"transformer.{LAYER}.lora_A.weight": down, f"transformer.{LAYER}.lora_B.weight": up}
    unet = sd_engines.load_unet(folder, store=store.root)
    before, weight = unet(*arguments()), unet._model.weights[f"{LAYER}.weight"]
    unet.set_weights(folder, loras=[(lora, 1.0)])
    change, wanted = (unet._model.weights[f"{LAYER}.weight"] - weight).flatten(), (up @ down).flatten()
    assert float(change @ wanted / (wanted @ wanted)) == pytest.approx(1, abs=0.05)
    assert not torch.equal(unet(*arguments()), before)
    assert len(store.engines()) == 1


@pytest.mark.parametrize("factor", [1, 0.3, 1.01, 100, 0])
def test_a_changed_fp8_weight_is_rounded_to_a_neighbour_without_bias(factor):
    """It has more values than the noise has before it repeats, and every finite value of fp8."""
    from sd_engines._weights.quantised import QuantisedWeight

    every = torch.arange(-128, 128, dtype=torch.int8).view(torch.float8_e4m3fn)
    base = QuantisedWeight(every[every.float().isfinite()].expand(8000, -1), torch.tensor(0.003))
    wanted = base.dequantised() * factor
    rounded = base.changed_to(wanted, torch.Generator().manual_seed(0))
    step = wanted.abs() / 8 + rounded.scale / 512
    assert ((rounded.dequantised() - wanted).abs() <= step).all()
    assert ((rounded.dequantised() - wanted).mean(0).abs() <= step[0] / 40).all()
    if factor == 1:
        assert (rounded.dequantised() != wanted).float().mean() < 1e-4


def test_a_joined_layer_is_split_with_its_scales():
    from sd_engines._weights.lazy import Weights
    from sd_engines._weights.quantised import QuantisedWeight

    values, scale = torch.arange(24, dtype=torch.int8).view(6, 4), torch.arange(1.0, 7)[:, None]
    parts = Weights.of({"w": QuantisedWeight(values, scale)}).split({"w": ["a", "b"]}, {"w": [1, 2]})
    assert (parts.shapes, parts.storages.keys()) == ({"a": (2, 4), "b": (4, 4)}, {"a", "b"})
    assert torch.equal(parts["b"], (values * scale)[2:])
    assert parts.stored("b").data_ptr() == values[2:].data_ptr()


_INT8 = {"format": "int8_tensorwise", "convrot": True}


@pytest.mark.parametrize(
    ("kind", "value", "message"),
    [
        ("comfy_quant", as_json({"format": "nvfp4"}), "quantised as 'nvfp4', which engines do not read"),
        ("comfy_quant", as_json({"format": ["int8"]}), "which engines do not read"),
        ("comfy_quant", as_json(_INT8)[:-3], "damaged .*holds no JSON"),
        ("comfy_quant", torch.ones(9), "damaged .*holds no JSON"),
        ("comfy_quant", as_json({**_INT8, "convrot_groupsize": 32}), "in groups of 32"),
        ("comfy_quant", as_json({"format": "float8_e4m3fn"}), "of type i8, and not float8_e4m3fn"),
        ("comfy_quant", None, "hold integers"),
        ("weight_scale", None, "weight_scale is missing"),
        ("weight_scale", torch.ones(256, 8), r"scales of shape \[256, 8\]"),
        ("weight_scale", torch.ones(1, 256), r"scales of shape \[1, 256\]"),
        ("weight_scale", torch.full([256, 1], torch.nan), "not finite"),
        ("weight", None, "has no weight"),
    ],
)
def test_a_damaged_or_unknown_layer_is_refused(kind, value, message, tmp_path):
    module = quantised.transformer()
    tensors = module.state_dict() | {
        f"{LAYER}.weight": torch.ones(256, 256, dtype=torch.int8),
        f"{LAYER}.weight_scale": torch.ones(256, 1),
        f"{LAYER}.comfy_quant": as_json(_INT8),
        f"{LAYER}.{kind}": value,
    }
    folder = quantised.save(tmp_path, module, {k: x for k, x in tensors.items() if x is not None}, {})
    with pytest.raises(EngineError, match=message) as caught:
        read_model(folder).weights[f"{LAYER}.weight"]
    assert caught.value.remedy


def test_unreadable_integers_are_named_as_in_the_file():
    tensors = dits.wan_file(dits.wan(num_layers=1, **dits.FULL_HEADS["wan"]))
    tensors["blocks.0.ffn.0.weight"] = tensors["blocks.0.ffn.0.weight"].to(torch.int8)
    with pytest.raises(EngineError, match=r"such as blocks\.0\.ffn\.0\.weight, hold integers"):
        read_model(tensors)


@pytest.mark.slow
def test_export_says_that_an_engine_for_8_bit_weights_serves_only_such_models(store, tmp_path, capsys):
    _, folder = saved(tmp_path / "model", "fp8")
    flags = ["--width", "64", "--height", "64", "--device", "cpu", "--store", str(store.root)]
    assert main(["export", str(folder), *flags]) == 0
    assert "checkpoints that have this one's layers in the same 8-bit form" in capsys.readouterr().out


@pytest.mark.parametrize("dtype", [torch.float8_e4m3fn, torch.float8_e5m2])
@pytest.mark.parametrize("command", [["export", "--device", "cpu"], ["inspect"]])
def test_a_file_with_a_damaged_scale_is_refused(command, dtype, store, tmp_path, capsys):
    tensors, layers = quantised.quantise(module := quantised.transformer(), "fp8")
    tensors[f"{LAYER}.weight_scale"] = torch.tensor(torch.nan)
    tensors[f"{LAYER}.weight"] = tensors[f"{LAYER}.weight"].float().to(dtype)
    folder = quantised.save(tmp_path / "model", module, tensors, layers)
    assert main([*command, str(folder), "--store", str(store.root)]) == 2
    assert "not finite). Download it again." in capsys.readouterr().err
    assert not store.engines()


def test_an_fp8_layer_that_has_lost_its_scale_is_refused(tmp_path):
    module = quantised.transformer()
    tensors, layers = quantised.quantise(module, "fp8")
    del tensors[f"{LAYER}.weight_scale"]
    with pytest.raises(EngineError, match="weight_scale is missing"):
        read_model(quantised.save(tmp_path, module, tensors, layers))


def scaled_without_json(dtype=torch.float8_e4m3fn, peak=448, kind="scale_weight"):
    """Returns a Wan file in floats, and in fp8 with scales in its blocks and without them elsewhere."""
    floats = dits.wan_file(dits.wan(num_layers=1, **dits.FULL_HEADS["wan"]))
    tensors = {name: x.to(dtype) for name, x in floats.items()}
    for name, x in floats.items():
        if x.ndim == 2 and name.startswith("blocks."):
            scale = x.abs().max() / peak
            tensors |= {name: (x / scale).to(dtype), name.removesuffix("weight") + kind: scale}
    return floats, tensors


@pytest.mark.parametrize("kind", ["scale_weight", "weight_scale"])
@pytest.mark.parametrize(
    ("dtype", "peak"), [(torch.float8_e4m3fn, 448), (torch.float8_e4m3fn, 240), (torch.float8_e5m2, 57_344)]
)
def test_plain_fp8_beside_scaled_fp8_is_told_from_a_lost_scale(dtype, peak, kind):
    floats, tensors = scaled_without_json(dtype, peak, kind)
    weights = read_model(tensors).weights
    assert torch.equal(weights["proj_out.weight"].float(), floats["head.head.weight"].to(dtype).float())
    del tensors[f"blocks.0.self_attn.k.{kind}"]
    with pytest.raises(EngineError, match=r"damaged .*self_attn\.k\.weight holds scaled fp8"):
        read_model(tensors)


def test_a_file_that_has_lost_every_scale_is_refused():
    floats, tensors = scaled_without_json()
    with pytest.raises(EngineError, match="its scale is missing"):
        read_model({name: tensors[name] if name.startswith("blocks.") else x for name, x in floats.items()})


def test_t5s_large_embeddings_are_not_taken_for_scaled_fp8():
    large = torch.full([4, 4], 320.0).to(torch.float8_e4m3fn)
    names = ("shared", "encoder.block.0.layer.0.SelfAttention.relative_attention_bias")
    tensors = {f"model.diffusion_model.{name}": x for name, x in scaled_without_json()[1].items()}
    assert read_model(
        tensors | {f"text_encoders.umt5xxl.{x}.weight": large for x in names}
    ).weights.has_scales
