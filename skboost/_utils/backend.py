"""NumPy or CuPy behind one interface, and the choice between them.

The numerics are written against the Python array API standard, and get its namespace
from a ``Backend``. A solver opens one for the length of a fit. CuPy is imported only
when a GPU is wanted. ``seeded`` is for training with torch, whose generators are
global and one to a device.
"""

import math
import random
import re
import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeAlias

import array_api_compat
import numpy as np
import psutil
from numpy.typing import NDArray

from skboost.exceptions import warn

Array: TypeAlias = Any  # lives on a backend's device
HostArray: TypeAlias = NDArray[Any]
# Where a Linux container finds its limit of memory, under either version of cgroups.
MEMORY_LIMITS = (
    Path("/sys/fs/cgroup/memory.max"),
    Path("/sys/fs/cgroup/memory/memory.limit_in_bytes"),
)

# A second or so of work on a CPU. Less than this cannot repay starting CUDA.
GPU_WORTHY_FLOPS = 1e11
_INSTALL = (
    "Install the 'cuda12' or 'cuda13' extra, which brings CUDA's libraries "
    '(pip install ".[cuda13]" in a clone of skboost)'
)
# Threads share the global generators, so only one at a time may seed them.
_SEEDING = threading.RLock()


def on_gpu(data: Any) -> bool:
    """Tell whether ``data`` is a CuPy array or a CUDA tensor."""
    return array_api_compat.is_cupy_array(data) or (
        array_api_compat.is_torch_array(data) and data.is_cuda
    )


def off_host(data: Any) -> bool:
    """Tell whether ``data`` is an array of any library on a device of its own."""
    standard = hasattr(data, "__array_namespace__") and hasattr(data, "__dlpack__")
    return on_gpu(data) or (standard and not isinstance(data, np.ndarray | np.generic))


def to_host(data: Any) -> Any:
    """Return other libraries' arrays and tensors as NumPy's, and all else as it is."""
    if isinstance(data, np.ndarray):
        return data
    if array_api_compat.is_cupy_array(data):
        return data.get()
    if array_api_compat.is_torch_array(data):
        if data.is_floating_point() and data.element_size() < 4:
            data = data.float()  # NumPy has no bfloat16
        return data.numpy(force=True)
    return np.from_dlpack(data, device="cpu") if off_host(data) else data


@dataclass(frozen=True)
class Backend:
    """An array namespace on one device, with a generator that draws there.

    ``memory`` is in bytes: all that the host has, or what is free on a GPU.
    """

    name: str
    xp: Any
    device: Any
    rng: Any
    memory: int

    def owns(self, data: Any) -> bool:
        """Tell whether ``data`` is an array that lives on this device, off the host."""
        if self.name == "cpu" or type(data) is not type(self.zeros(0)):
            return False
        return data.device == self.device

    def require_memory(self, what: str, n_bytes: int, remedy: str) -> None:
        """Refuse work that needs more memory than the device has."""
        if n_bytes > self.memory:
            raise MemoryError(
                f"{what} would need about {n_bytes / 1e9:,.1f} GB, and {self.name!r} "
                f"has {self.memory / 1e9:,.1f} GB for it. {remedy}"
            )

    def fetch(self, matrix: Any) -> Any:
        """Return a matrix on the host, whether it was there or on this device."""
        return self.to_host(matrix) if self.owns(matrix) else matrix

    def adopt(self, data: Any) -> Any:
        """Return an array of this device as it is, and any other on the host."""
        is_tensor = array_api_compat.is_torch_array(data) and data.is_cuda
        if is_tensor and str(data.device) == self.name and data.element_size() >= 4:
            return self.xp.from_dlpack(data.detach())
        return data if self.owns(data) else to_host(data)

    def asarray(self, data: Any, dtype: str = "float64") -> Array:
        """Put ``data`` on the device, in that type."""
        if self.owns(data):
            return self.xp.astype(data, getattr(self.xp, dtype), copy=False)
        return self.xp.asarray(data, dtype=getattr(self.xp, dtype), device=self.device)

    def to_host(self, array: Array) -> HostArray:
        """Fetch an array from the device."""
        return to_host(array)

    def take(self, array: Array, rows: HostArray) -> Array:
        """Return some rows of an array on the device."""
        return self.xp.take(array, self.asarray(rows, "int64"), axis=0)

    def float_type(self, data: Any) -> str:
        """Name the type to compute in, for a matrix on the host or on this device."""
        xp = self.xp if self.owns(data) else np
        return "float32" if data.dtype == xp.float32 else "float64"

    def zeros(self, *shape: int, dtype: str = "float64") -> Array:
        """Return zeros on the device."""
        return self.xp.zeros(shape, dtype=getattr(self.xp, dtype), device=self.device)

    def times(self, batch: Array, matrix: Array) -> Array:
        """Return ``batch @ matrix`` as one product, which is faster than a stack.

        The shapes are (n, n_outputs, size) and (size, n_columns).
        """
        flat = self.xp.reshape(batch, (-1, batch.shape[2])) @ matrix
        return self.xp.reshape(flat, (*batch.shape[:2], -1))

    def normal(self, *shape: int) -> Array:
        """Draw standard normal float32 numbers."""
        if not isinstance(self.rng, np.random.Generator):
            return self.rng.standard_normal(shape, dtype=np.float32)
        draws = _box_muller(self.rng, math.prod(shape))
        return self.asarray(draws.reshape(shape), "float32")

    def chi_square(self, degrees: int, size: int) -> Array:
        """Draw the squared lengths of ``size`` normal vectors, in float32."""
        if degrees <= 0:
            return self.zeros(size, dtype="float32")
        return self.asarray(self.rng.chisquare(degrees, size), "float32")


def _box_muller(rng: np.random.Generator, count: int) -> HostArray:
    """Return standard normal float32 numbers, by Box and Muller's transform.

    It vectorises, as NumPy's ziggurat does not. Draws are the random solver's largest
    cost on small problems, which took up to half as long again with NumPy's own.
    """
    bits = rng.bit_generator.random_raw((count + 1) // 2).view(np.int32)
    radius, angle = draws = bits.astype(np.float32).reshape(2, -1)
    radius[:] = np.sqrt(-2 * np.log((np.abs(radius) + 0.5) * 2.0**-31))
    angle *= math.pi * 2.0**-31
    cosine = np.cos(angle)
    np.multiply(radius, np.sin(angle, out=angle), out=angle)
    radius *= cosine
    return draws.ravel()[:count]


def cpu_backend(seed: int) -> Backend:
    """Return NumPy as a backend."""
    limits = (path.read_text().strip() for path in MEMORY_LIMITS if path.exists())
    sizes = [psutil.virtual_memory().total, *map(int, filter(str.isdigit, limits))]
    rng = np.random.Generator(np.random.SFC64(seed))
    return Backend("cpu", np, "cpu", rng, min(sizes))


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


def backend_near(rows: Any, device: str) -> AbstractContextManager[Backend]:
    """Open the backend for one pass over ``rows``. "auto" is where they are."""
    check_device(device)
    return open_backend(choose_device(device, gpu_holding(rows), 0), 0)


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


@contextmanager
def seeded(seed: int, device: Any = "cpu") -> Iterator[None]:
    """Seed Python, NumPy, and torch on the CPU and ``device``, for a while."""
    import torch

    device = torch.device(device)
    gpus = [device] if device.type == "cuda" else []
    with _SEEDING, torch.random.fork_rng(gpus):
        python_state, numpy_state = random.getstate(), np.random.get_state()  # noqa: NPY002
        try:
            random.seed(seed)
            np.random.seed(seed)  # noqa: NPY002
            torch.default_generator.manual_seed(seed)
            for gpu in gpus:
                with torch.cuda.device(gpu):
                    torch.cuda.manual_seed(seed)
            yield
        finally:
            random.setstate(python_state)
            np.random.set_state(numpy_state)  # noqa: NPY002
