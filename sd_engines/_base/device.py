"""The processor that we run on: its name, its clock and its memory."""

import contextlib
import ctypes
import functools
import gc
import platform
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TypeVar

import psutil
import torch

from .errors import EngineError, OutOfMemory, one_line

_T = TypeVar("_T")
_ROOM_TO_RUN_BYTES = 500_000_000
_DECODING_BYTES_PER_LATENT_CELL = 6 * 256 * 4 * 8 * 8
"""An estimate for PyTorch's VAE: six fp32 tensors of 256 channels, for each of a cell's 8x8 pixels."""
_FEWEST_LATENT_CELLS = 64 * 64


def default_device() -> torch.device:
    return torch.device("cuda" if torch.cuda.is_available() else "cpu")


def named_device(name: str | None) -> torch.device:
    try:
        device = default_device() if name is None else torch.device(name)
    except RuntimeError:
        raise EngineError(f"There is no device {name!r}.", remedy="Use cpu, cuda or cuda:N.") from None
    if device.type == "cuda" and (device.index or 0) >= (count := torch.cuda.device_count()):
        raise EngineError(
            f"torch sees {count} CUDA devices, so {name} is not there.", remedy="Use --device cpu."
        )
    return with_index(device)


def with_index(device: torch.device) -> torch.device:
    """Gives plain "cuda" the index of the current GPU, so that it equals a tensor's device."""
    if device.type == "cuda" and device.index is None:
        return torch.device("cuda", torch.cuda.current_device())
    return torch.device("cpu") if device.type == "cpu" else device


def has_own_memory(device: torch.device) -> bool:
    """Whether moving a tensor to the CPU makes room on `device`."""
    return device.type != "cpu"


@functools.cache
def processor_name(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    with contextlib.suppress(OSError):
        for line in Path("/proc/cpuinfo").read_text().splitlines():
            if line.startswith("model name"):
                return line.partition(":")[2].strip()
    return platform.processor() or platform.machine()


def timed(work: Callable[[], _T], device: torch.device) -> tuple[_T, float]:
    """Returns the result of `work` and its seconds, including what a GPU still has queued."""
    finish_queued_work(device)
    start = time.perf_counter()
    result = work()
    finish_queued_work(device)
    return result, time.perf_counter() - start


def free_bytes(device: torch.device) -> int:
    if device.type == "cuda":
        torch.cuda.empty_cache()
        return torch.cuda.mem_get_info(device)[0]
    return psutil.virtual_memory().available


def total_bytes(device: torch.device) -> int:
    if device.type == "cuda":
        return torch.cuda.get_device_properties(device).total_memory
    return psutil.virtual_memory().total + psutil.swap_memory().total


def require_room(device: torch.device, size_bytes: int, purpose: str) -> None:
    """Checks for free memory first, since Windows spills VRAM into RAM and Linux kills the process."""
    if size_bytes and size_bytes + _ROOM_TO_RUN_BYTES > (free := free_bytes(device)):
        raise out_of_memory(f"{purpose} takes {size_bytes / 1e9:.1f} GB, and {free / 1e9:.1f} GB are free")


def has_room_to_spare(device: torch.device, latent_cells: int) -> bool:
    """Whether a GPU could decode latents of this many cells while the engines keep their scratch memory."""
    if device.type != "cuda":
        return False
    cached_by_torch = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    needed = _DECODING_BYTES_PER_LATENT_CELL * max(latent_cells, _FEWEST_LATENT_CELLS)
    return torch.cuda.mem_get_info(device)[0] + cached_by_torch > needed


def used_bytes(device: torch.device) -> int:
    """Returns this process's resident memory, or for a GPU the VRAM that all processes use."""
    if device.type == "cuda":
        free, total = torch.cuda.mem_get_info(device)
        return total - free
    return psutil.Process().memory_info().rss


def peak_bytes() -> int:
    """Returns the most memory that this process has had resident."""
    if sys.platform == "win32":
        return int(psutil.Process().memory_info().peak_wset)
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def return_freed_memory(device: torch.device) -> None:
    """Has the allocators release freed memory, which neither the system nor another runtime could use."""
    gc.collect()
    if device.type == "cuda":
        torch.cuda.empty_cache()
    if sys.platform == "linux" and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        trim(0)


@contextlib.contextmanager
def torch_memory_errors() -> Iterator[None]:
    """Turns the several ways in which torch runs out of memory into `OutOfMemory`."""
    try:
        yield
    except (MemoryError, RuntimeError) as error:
        is_plain = isinstance(error, MemoryError | torch.cuda.OutOfMemoryError)
        if is_plain or "DefaultCPUAllocator" in str(error):
            raise out_of_memory(one_line(error, 120)) from error
        raise


def out_of_memory(detail: str) -> OutOfMemory:
    return OutOfMemory(
        f"There is not enough memory ({detail}).", remedy="Close other programs, or use a smaller size."
    )


def read_together(*tensors: torch.Tensor) -> list[torch.Tensor]:
    """Copies small tensors of any types to the CPU, with one wait for each device that they are on."""
    copies = list(tensors)
    for device in {x.device for x in tensors}:
        indices = [index for index, x in enumerate(tensors) if x.device == device]
        # `contiguous` would leave a tensor of one element with a stride that `view` refuses.
        flat = (
            tensors[index].detach().flatten().clone(memory_format=torch.contiguous_format)
            for index in indices
        )
        pieces = [x.view(torch.uint8) for x in flat]
        for index, piece in zip(indices, torch.cat(pieces).cpu().split(list(map(len, pieces))), strict=True):
            copies[index] = piece.clone().view(tensors[index].dtype).view(tensors[index].shape)
    return copies


def finish_queued_work(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.synchronize(device)
