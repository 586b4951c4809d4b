"""Deferred tensors give what ordinary ones do, and compute nothing until their values are read."""

import gc
import weakref

import pytest
import torch

from sd_engines._runtime.step_cache.deferred import Tape, computed, estimated

TRUE = torch.randn(2, 2, 3, 4, 4, generator=torch.Generator().manual_seed(0))
ESTIMATE = TRUE + 1
MASK = torch.linspace(0, 1, 4)


@pytest.fixture(autouse=True, params=[torch.no_grad, torch.inference_mode])
def _mode(request):
    with request.param():
        yield


@pytest.fixture
def runs():
    return []


@pytest.fixture
def defer(runs):
    def defer(tape=None):
        return (tape or Tape()).defer(lambda: runs.append(1) or list(TRUE.clone()), list(ESTIMATE.clone()))

    return defer


def in_place(a, b):
    view = a[:, :2]
    a *= 0.5
    a += b
    b.mul_(3)
    return view + b[:, 1:]


def with_an_operand_that_is_overwritten(a, _b):
    mask = MASK.clone()
    masked = a * mask
    mask.zero_()
    return masked


LAZY = {
    "weights": lambda a, b: 0.0 + 0.5 * a + b * MASK.to(b).sin(),
    "guess mode": lambda a, _b: torch.cat([torch.zeros_like(a), a]),
    "pooling": lambda a, _b: torch.mean(a, dim=(2, 3), keepdim=True).repeat(1, 1, *a.shape[2:]),
    "views": lambda a, _b: a[:1].expand(len(a), -1, -1, -1).flatten(2).unflatten(2, (2, 8)).to(torch.float64),
    "in place": in_place,
    "an overwritten operand": with_an_operand_that_is_overwritten,
}


@pytest.mark.parametrize("name", LAZY)
def test_a_hosts_arithmetic_waits_for_a_reader(name, defer, runs):
    result = LAZY[name](*defer())
    assert torch.equal(estimated(result), LAZY[name](*ESTIMATE.clone()))
    assert runs == []
    assert torch.equal(computed(result), LAZY[name](*TRUE.clone()))
    assert runs == [1]


def added_to_an_ordinary_tensor(a, _b):
    total = torch.ones(a.shape)
    total += a
    return total


def written_into_an_ordinary_tensor(a, b):
    torch.add(a, b, out=(total := torch.ones(a.shape)))
    total[:1] = a[:1]
    return total


def overwritten_after_use(a, _b):
    doubled = 2 * a
    a[0] = 0
    return (doubled + a).sin()


@pytest.mark.parametrize(
    "use",
    [
        lambda a, b: torch.nn.functional.group_norm(a + b, 1),
        lambda a, _b: a.data,
        lambda a, _b: torch.from_numpy(a.numpy()),
        added_to_an_ordinary_tensor,
        written_into_an_ordinary_tensor,
        overwritten_after_use,
    ],
)
def test_any_other_operation_gets_the_true_values(use, defer, runs):
    result = use(*defer())
    assert (type(result), runs) == (torch.Tensor, [1])
    assert torch.equal(result, use(*TRUE.clone()))


def test_tensors_of_two_tapes_are_computed_when_they_meet(defer):
    (a, _), (_, b) = defer(), defer()
    assert torch.equal(a + b, TRUE[0] + TRUE[1])


def test_a_computation_that_failed_is_tried_again():
    attempts = iter([lambda: 1 / 0, lambda: [TRUE[0]]])
    (a,) = Tape().defer(lambda: next(attempts)(), [ESTIMATE[0]])
    doubled = 2 * a
    with pytest.raises(ZeroDivisionError):
        computed(doubled)
    assert torch.equal(computed(doubled), 2 * TRUE[0])


def test_an_unread_tape_is_freed_without_the_garbage_collector(defer):
    gc.disable()
    try:
        result = in_place(*defer(tape := Tape()))
        reference = weakref.ref(tape)
        del result, tape
        assert reference() is None
    finally:
        gc.enable()
