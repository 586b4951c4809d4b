"""Z-Image, Anima and Wan under their original names, and called as a host without diffusers calls them."""

from dataclasses import replace

import pytest
import torch
from diffusers.loaders import single_file_utils as converters
from safetensors.torch import save_file

from sd_engines import EngineError
from sd_engines._base.precision import Precision
from sd_engines._base.presets import DEFAULT
from sd_engines._base.profiles import CallShape
from sd_engines._models.limits import MAX_ELEMENTS
from sd_engines._models.loading import read_model
from sd_engines._models.registry import ARCHITECTURES
from sd_engines._runtime.binding import Binding
from sd_engines._runtime.dispatch import Choice, Dispatcher
from sd_engines._runtime.on_demand import OnDemand
from sd_engines._runtime.reference import main_dtype
from tests.support import dits, models, parts

CPU = torch.device("cpu")
FILES = {
    "z_image": (
        dits.z_image,
        dits.z_image_file,
        converters.convert_z_image_transformer_checkpoint_to_diffusers,
    ),
    "anima": (dits.anima, dits.anima_file, converters.convert_cosmos_transformer_checkpoint_to_diffusers),
    "wan": (dits.wan_with_clip, dits.wan_file, converters.convert_wan_transformer_to_diffusers),
}


def built(name):
    build, to_file, _ = FILES[name]
    module = build(**dits.FULL_HEADS[name])
    return module, to_file(module)


def predicted(model, store, *arguments):
    call = model.architecture.call_at(*arguments)
    dispatcher = Dispatcher(Binding(model, CPU, "ort"), store)
    served = OnDemand("ort").run(dispatcher, call, Choice(Precision.FP32))
    assert served.engine.check.passed
    return model.architecture.unpatchified(served.noise, call)


@pytest.mark.parametrize("name", FILES)
def test_a_file_reads_in_place_as_diffusers_converts_it(name, tmp_path):
    _, tensors = built(name)
    theirs = FILES[name][2](dict(tensors))
    model = read_model(tensors)
    ours = model.architecture.to_library(model.weights)
    assert ours.keys() == theirs.keys()
    assert all(
        ours[key].data_ptr() == x.data_ptr() and torch.equal(ours[key], x) for key, x in theirs.items()
    )
    prefixed = {f"model.diffusion_model.{key.removeprefix('net.')}": x for key, x in tensors.items()}
    save_file(prefixed, path := tmp_path / "model.safetensors")
    assert read_model(path).architecture == model.architecture


@pytest.mark.parametrize(
    ("name", "lost"),
    [
        ("z_image", "layers.1.attention.qkv.weight"),
        ("anima", "net.blocks.1.cross_attn.k_norm.weight"),
        ("wan", "blocks.1.modulation"),
        ("wan", "patch_embedding.weight"),
    ],
)
def test_a_missing_tensor_is_named_as_the_file_would_have_it(name, lost):
    _, tensors = built(name)
    del tensors[lost]
    with pytest.raises(EngineError, match=lost):
        read_model(tensors)


def test_relatives_with_further_layers_are_refused():
    with pytest.raises(EngineError, match=r"unexpected .vace_blocks"):
        read_model(built("wan")[1] | {"vace_blocks.0.after_proj.bias": torch.ones(256)})
    with pytest.raises(EngineError, match="Cosmos model for video"):
        read_model(dits.anima_file(dits.anima(in_channels=17)))


@pytest.mark.slow
@torch.no_grad()
def test_z_image_predicts_the_velocity_from_sigmas(store):
    module, tensors = built("z_image")
    latent, sigmas, context = torch.randn(2, 16, 1, 6, 10), torch.rand(2), torch.randn(2, 35, dits.TEXT_WIDTH)
    expected = -torch.stack(module(list(latent), 1 - sigmas, list(context)).sample)
    assert models.error(predicted(read_model(tensors), store, latent, sigmas, context), expected) < 1e-4


@pytest.mark.slow
@torch.no_grad()
def test_anima_leaves_its_text_adapter_out_and_assumes_no_padding(store):
    module, tensors = built("anima")
    model = read_model(tensors | {"net.llm_adapter.embed.weight": torch.ones(3, 3)})
    arguments = torch.randn(2, 16, 1, 6, 10), torch.rand(2), torch.randn(2, 9, dits.TEXT_WIDTH)
    expected = module(*arguments, padding_mask=torch.zeros(1, 1, 6, 10)).sample
    assert models.error(predicted(model, store, *arguments), expected) < 1e-4


@pytest.mark.slow
@torch.no_grad()
def test_wan_takes_a_timestep_for_each_frame(store):
    module, tensors = built("wan")
    latent, timesteps = torch.randn(2, 36, 3, 6, 2), 999 * torch.rand(2, 3)
    prompt = torch.randn(2, 512, parts.T5_WIDTH), torch.randn(2, 7, dits.IMAGE_WIDTH)
    expected = module(latent, timesteps.repeat_interleave(3, 1), *prompt).sample
    assert models.error(predicted(read_model(tensors), store, latent, timesteps, *prompt), expected) < 1e-4


def test_wan_in_half_precision_is_not_taken_for_fp32_by_its_table(tmp_path):
    (module := dits.wan()).save_pretrained(tmp_path)
    loaded = type(module).from_pretrained(tmp_path, torch_dtype=torch.bfloat16)
    assert (next(loaded.parameters()).dtype, main_dtype(loaded)) == (torch.float32, torch.bfloat16)


@pytest.mark.parametrize(("name", "frames"), [("wan-1.3b", 81), ("wan-5b", 121), ("wan-14b", 81)])
def test_wans_default_profile_takes_720p_and_a_longer_one_stays_addressable(name, frames):
    model = ARCHITECTURES[name]
    limits, shape = model.limits, CallShape(1, 88, 160, 512, frames)
    profile = limits.profile_for(DEFAULT)
    assert limits.largest_batch(profile, shape)
    longer = replace(profile, frames=profile.frames.widened(801))
    for span in limits.spans(longer):
        largest = limits.corners(span)[-1]
        assert largest["batch"] * largest["tokens"] * model.mlp_width <= MAX_ELEMENTS
    assert not limits.largest_batch(longer, shape._replace(frames=801))


def test_making_a_call_reads_no_value_back():
    """A tensor on the meta device raises at any read, where one on a GPU would make the host wait."""

    def empty(*shape):
        return torch.empty(shape, device="meta")

    image, video = empty(2, 16, 1, 6, 10), empty(2, 36, 3, 6, 10)
    captions = [empty(length, dits.TEXT_WIDTH) for length in (5, 40)]
    for name, arguments in {
        "z_image": (list(image), empty(2), captions),
        "anima": (image, empty(2), empty(2, 9, dits.TEXT_WIDTH), None, empty(1, 1, 48, 80)),
        "wan": (video, empty(2, 45), empty(2, 512, parts.T5_WIDTH), empty(2, 7, dits.IMAGE_WIDTH)),
    }.items():
        module, tensors = built(name)
        model = read_model(tensors).architecture
        first, finish, others = model.bridge.translate(module.to("meta"), *arguments)
        result = finish([empty(*call.latent.shape[:2], model.out_channels) for call in (first, *others)])
        assert [x.shape[-2:] for x in result.sample] == [(6, 10)] * 2
