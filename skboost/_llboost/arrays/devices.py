"""Choosing between the CPU and a GPU, and opening a backend there."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import array_api_compat

from skboost._llboost.arrays.backend import Backend, cpu_backend, on_gpu
from skboost._warnings import warn

# A second or so of work on a CPU. Less than this cannot repay starting CUDA.
GPU_WORTHY_FLOPS = 1e11
_INSTALL = (
    "Install the 'cuda12' or 'cuda13' extra, which brings CUDA's libraries "
    '(pip install ".[cuda13]" in a clone of skboost)'
)


def check_device(device: Any, *, available: bool = True) -> None:
    """Raise unless ``device`` is well formed and, if asked, usable in this process."""
    if not isinstance(device, str) or not re.fullmatch(r"auto|cpu|cuda(:\d+)?", device):
        raise ValueError(
            f"device must be 'auto', 'cpu', 'cuda' or 'cuda:N', got {device!r}."
        )
    if not (available and device.startswith("cuda")):
        return
    if obstacle := _absence(device) or _failure(_index(device)):
        raise RuntimeError(f"device={device!r} {obstacle}, or use device='cpu'.")


def choose_device(device: str, data_gpu: int | None, flops: float) -> str:
    """Return "cpu" or "cuda:N", given the input's GPU and the size of the job."""
    if device != "auto":
        return device if device == "cpu" else f"cuda:{_index(device)}"
    gpu = "cuda" if data_gpu is None else f"cuda:{data_gpu}"
    if (data_gpu is None and flops < GPU_WORTHY_FLOPS) or _absence(gpu):
        return "cpu"
    if failure := _failure(index := _index(gpu)):
        warn(f"Using the CPU, because the GPU {failure}, or use device='cpu'.")
        return "cpu"
    return f"cuda:{index}"


def gpu_holding(*inputs: Any) -> int | None:
    """Return the index of the first GPU that holds one of ``inputs``."""
    for data in filter(on_gpu, inputs):
        cupy = array_api_compat.is_cupy_array(data)
        return data.device.id if cupy else data.device.index
    return None


@contextmanager
def open_backend(device: str, seed: int) -> Iterator[Backend]:
    """Yield the backend of "cpu" or "cuda:N"; that GPU is current meanwhile."""
    if device == "cpu":
        yield cpu_backend(seed)
        return
    import cupy

    with cupy.cuda.Device(_index(device)) as gpu:
        xp = array_api_compat.array_namespace(cupy.empty(0))
        pool = cupy.get_default_memory_pool()
        free = gpu.mem_info[0] + pool.free_bytes()
        try:
            yield Backend(device, xp, gpu, cupy.random.default_rng(seed), free)
        finally:
            pool.free_all_blocks()  # torch cannot use what CuPy keeps in reserve


def _index(device: str) -> int:
    """Return the N of "cuda:N", or for "cuda" that of the current GPU."""
    import cupy

    return int(device.partition(":")[2] or cupy.cuda.runtime.getDevice())


def _absence(device: str) -> str | None:
    """Say what is missing for this GPU to be found, with the remedy."""
    try:
        import cupy
    except ImportError:
        return f"needs CuPy. {_INSTALL}"
    try:
        count, index = cupy.cuda.runtime.getDeviceCount(), _index(device)
    except RuntimeError as error:
        return f"needs a GPU, but CUDA reports: {error}. Check the driver"
    if index >= count:
        return f"is not among the {count} GPUs that CUDA sees. Choose one of them"
    return None


def _failure(index: int) -> str | None:
    """Try a kernel, a product and an ``eigh``: NVRTC, cuBLAS and cuSOLVER."""
    import cupy

    try:
        with cupy.cuda.Device(index):
            matrix = cupy.eye(2) + 1
            cupy.linalg.eigh(matrix @ matrix)[0].get()
    except Exception as error:  # each library fails with a class of its own
        return f"fails a first small computation: {error!r}. {_INSTALL}"
    return None
