"""The diffusion transformers, on a stand-in for Forge Neo."""

import pytest
import torch

from sd_engines._base.errors import EngineError
from sd_engines._base.progress import Progress
from sd_engines._models import flux, flux2
from sd_engines._runtime.request import Request
from sd_engines._weights.lazy import Weights
from tests.hosts.webui.standin import neo
from tests.hosts.webui.standin.neo import OUTSIDE
from tests.support import dits, models, parts, quantised

PROFILE = {"batch": [1, 1, 2], "height_px": [32, 64, 128], "width_px": [32, 64, 128], "tokens": 75}


@pytest.fixture
def host_class():
    return neo.Neo


def load_flux(host, reference=None, family=flux):
    reference = reference or parts.flux()
    model = family.read(Weights.of(reference.state_dict()), reference.config)
    tensors = {
        f"{theirs}.{kind}": torch.cat([model.weights[f"{layer}.{kind}"] for layer in ours])
        for theirs, ours in model.architecture.original_layers.items()
        for kind in ("weight", "bias")
        if f"{ours[0]}.{kind}" in model.weights
    }
    config = reference.config
    settings = {"pe_embedder.axes_dim": list(config.axes_dims_rope), "global_modulation": family is flux2}
    settings["pe_embedder.theta"] = config.get("rope_theta", 10_000)
    module = host.load_transformer("flux", reference, tensors, settings)
    ids = (torch.randint(9, (1, n, len(config.axes_dims_rope))).float().expand(2, -1, -1) for n in (21, 9))
    arguments = torch.randn(2, 21, 16), torch.rand(2), torch.randn(2, 9, parts.T5_WIDTH), *ids
    return module, arguments + ((torch.randn(2, 24), torch.tensor([3.5, 1])) if family is flux else ())


def load_flux2(host):
    return load_flux(host, parts.flux2(rope_theta=500), flux2)


def load_z_image(host, **changes):
    reference = dits.z_image(rope_theta=100)
    for name, layer in reference.named_modules():
        if name.endswith(("norm_q", "norm_k")):
            layer.eps = torch.finfo(torch.float32).eps
    settings = {"patch_size": 2, "pad_tokens_multiple": 32, "time_scale": 1000.0}
    settings |= {"rope_embedder.axes_dim": [12, 6, 6], "rope_embedder.theta": 100}
    settings |= {"layers.0.ffn_norm1.eps": 1e-5, "layers.0.attention.q_norm.eps": None}
    module = host.load_transformer("lumina", reference, dits.z_image_file(reference), settings | changes)
    return module, (torch.randn(2, 16, 7, 10), torch.rand(2), torch.randn(2, 40, dits.TEXT_WIDTH))


def load_anima(host):
    reference = dits.anima(in_channels=17, concat_padding_mask=False)
    for name, layer in reference.named_modules():
        if name.endswith(("norm_q", "norm_k")):
            layer.eps = 1e-6
    tensors = {name.removeprefix("net."): x for name, x in dits.anima_file(reference).items()}
    module = host.load_transformer("anima", reference, tensors, {"patch_spatial": 2, "patch_temporal": 1})
    return module, (torch.randn(2, 16, 1, 7, 10), torch.rand(2), torch.randn(2, 9, dits.TEXT_WIDTH))


def load_wan(host, reference=None):
    reference = reference or dits.wan(in_channels=36)
    settings = {"dim": 32, "num_heads": 2, "eps": 1e-6}
    module = host.load_transformer("wan", reference, dits.wan_file(reference), settings)
    return module, (torch.randn(2, 36, 3, 7, 10), 999 * torch.rand(2), torch.randn(2, 9, parts.T5_WIDTH))


@pytest.fixture
def export(service):
    return lambda: service.export(Request.parse(service.store, profile=PROFILE), Progress())


@pytest.fixture
def generate(host):
    def generate(arguments, limit=1e-4, **extras):
        """Holds a step against the same one with engines off, and returns its infotext."""
        extras = {"control": None, "transformer_options": {"cond_or_uncond": [0]}} | extras
        host.opts.sd_unet = "None"
        _, expected = host.step(arguments, **extras)
        host.opts.sd_unet = "Engines (always)"
        host.step(arguments, **extras)  # which may have a self-check
        OUTSIDE.calls = 0
        fields, result = host.step(arguments, **extras)
        assert result.shape == expected.shape
        assert models.error(result, expected) < limit
        assert (OUTSIDE.calls == 0) == ("Engine" in fields) == ("Engine fallback" not in fields)
        return fields

    return generate


@pytest.mark.slow
@pytest.mark.parametrize(
    ("load", "family"),
    [
        (load_flux, "Flux.1"),
        (load_flux2, "Flux.2"),
        (load_z_image, "Z-Image"),
        (load_anima, "Anima"),
        (load_wan, "Wan"),
    ],
)
def test_each_family_is_exported_checked_and_served(load, family, host, export, generate, service):
    _, arguments = load(host)
    assert generate(arguments) == {
        "Engine fallback": f"no engine has been exported for this {family} model yet"
    }
    engine = export()
    assert (engine.family, engine.check.passed, engine.check.reference) == (
        family,
        True,
        "the WebUI's transformer",
    )
    assert generate(arguments) == {"Engine": engine.id}
    assert service.is_xl()


def quantise(module, reference, form):
    """Gives the attention's output layers comfy-kitchen's tensors, and `reference` the values of those."""
    (layout, options), operations = quantised.LAYOUTS[form], neo.mixed_precision_ops()
    for index, block in enumerate(reference.transformer_blocks):
        layer, theirs = module.get_submodule(f"double_blocks.{index}.img_attn.proj"), block.attn.to_out[0]
        weight = neo.QuantizedTensor.from_float(theirs.weight.data, layout, **options)
        theirs.weight.data = weight.dequantize()
        layer.__class__, layer.weight = operations.Linear, torch.nn.Parameter(weight, requires_grad=False)
        layer.input_scale = torch.nn.Parameter(torch.ones(()))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("form", "precision", "limit"), [("fp8", "fp32", 1e-4), ("convrot-64", "int8", 0.02)]
)
def test_8_bit_weights_are_read_in_place_and_followed(
    form, precision, limit, host, export, generate, adapter, service
):
    reference = parts.flux(num_attention_heads=4)
    module, arguments = load_flux(host, reference)
    quantise(module, reference, form)
    engine = export()
    assert (str(engine.recipe.precision), engine.check.passed) == (precision, True)
    assert not any("Precision" in each for each in service.conditions_of_use(engine))
    fields = generate(arguments, limit)
    assert (fields["Engine"], fields.get("Engine precision", "fp32")) == (engine.id, precision)
    stored = adapter.servers[module].binding.model.weights.stored("transformer_blocks.0.attn.to_out.0.weight")
    assert stored.values is module.get_parameter("double_blocks.0.img_attn.proj.weight")._qdata

    _, before = host.step(arguments)
    for block in reference.transformer_blocks:  # as after a LoRA, which Neo merges and quantises again
        block.attn.to_out[0].weight.data *= -4
    quantise(module, reference, form)
    _, after = host.step(arguments)
    assert models.error(after, before) > 2 * limit
    assert models.error(after, host.step(arguments)[1]) == 0
    assert generate(arguments, limit) == fields


@pytest.mark.slow
def test_a_model_that_comes_in_int8_gets_an_automatic_build(host, export, generate):
    load_anima(host)
    export()
    host.opts.sd_engines_build_automatically = True
    module, arguments = load_flux(host, reference := parts.flux(num_attention_heads=4))
    quantise(module, reference, "convrot-64")
    assert generate(arguments, 0.02)["Engine precision"] == "int8"


def in_gguf(module):
    module.img_in.__class__ = neo.ForgeOperationsGGUF.Linear


def in_4_bits(module):
    weight = neo.QuantizedTensor.from_float(torch.randn(32, 16), "TensorCoreNVFP4Layout")
    module.img_in.weight = torch.nn.Parameter(weight, requires_grad=False)


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        (in_gguf, "quantised in a form that engines do not read"),
        (in_4_bits, "quantised in a form that engines do not read"),
        (lambda x: setattr(x.img_in, "weight_function", [abs]), "applies LoRAs as each layer runs"),
        (lambda x: setattr(x, "activation", torch.nn.ReLU()), "the layer activation is a ReLU"),
        (lambda x: setattr(x.pe_embedder, "theta", 5), "has theta 5"),
        (lambda x: x.img_in.register_forward_hook(lambda *_: None), "changes the transformer"),
        (lambda x: delattr(x, "config"), "cannot be compared with its config"),
    ],
)
def test_other_storage_and_patches_run_on_pytorch(change, reason, host, generate):
    module, arguments = load_flux(host)
    change(module)
    assert reason in generate(arguments)["Engine fallback"]


def test_an_export_says_that_it_cannot_read_gguf(host, export):
    in_gguf(load_flux(host)[0])
    with pytest.raises(EngineError, match=r"^The model's weights are quantised in a form .* 4 bits\.$"):
        export()


def test_weights_that_are_swapped_out_run_on_pytorch(host, generate, monkeypatch):
    _, arguments = load_flux(host)
    monkeypatch.setattr("sd_engines.hosts._webui.live.with_index", lambda _: torch.device("meta"))
    assert "keeps the model off the GPU" in generate(arguments)["Engine fallback"]


@pytest.mark.parametrize(
    ("load", "extras", "reason"),
    [
        (load_flux, {"control": {"input": []}}, "passes control"),
        (load_flux, {"transformer_options": {"patches_replace": {"dit": {0: 1}}}}, "changes the transformer"),
        (load_z_image, {"attention_mask": torch.ones(2, 40)}, "passes attention_mask"),
        (lambda host: load_z_image(host, time_scale=1.0), {}, "has time_scale 1.0"),
        (load_anima, {"t5xxl_ids": torch.ones(2, 9)}, "passes t5xxl_ids"),
        (load_wan, {"clip_fea": torch.ones(2, 9, 8)}, "passes clip_fea"),
    ],
)
def test_what_the_graph_lacks_runs_on_pytorch(load, extras, reason, host, generate):
    assert reason in generate(load(host)[1], **extras)["Engine fallback"]


@pytest.mark.parametrize("load", [load_z_image, load_anima])
def test_reference_images_run_on_pytorch(load, host, generate):
    _, arguments = load(host)
    OUTSIDE.dynamic_args["ref_latents"] = [torch.zeros(1, 16, 1, 4, 4)]
    assert "has reference images" in generate(arguments)["Engine fallback"]
