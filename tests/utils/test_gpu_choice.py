"""Finding, trying and leaving a GPU, with a stand-in for CuPy."""

import sys
from types import SimpleNamespace
from unittest.mock import MagicMock

import numpy as np
import pytest
from problems import boost, fit_head, make_data

from skboost._utils import backend, blocks


def fake_cupy(count, current=0, broken=None):
    cupy = MagicMock(ndarray=type("Array", (), {}))
    cupy.cuda.runtime.getDeviceCount.side_effect = (
        RuntimeError("no driver") if count is None else lambda: count
    )
    cupy.cuda.runtime.getDevice.return_value = current
    cupy.cuda.Device.return_value.__exit__.return_value = False
    matrix = cupy.eye.return_value.__add__.return_value
    steps = {
        "nvrtc": cupy.eye,
        "cublas": matrix.__matmul__,
        "cusolver": cupy.linalg.eigh,
    }
    if broken:
        steps[broken].side_effect = OSError(f"lib{broken}.so not found")
    return cupy


@pytest.mark.parametrize(
    ("cupy", "name", "message"),
    [
        (None, "cuda", "'cuda12' or 'cuda13' extra"),
        (fake_cupy(None), "cuda", "no driver"),
        (fake_cupy(1), "cuda:1", "not among the 1 GPUs"),
        (fake_cupy(1, broken="cublas"), "cuda", "libcublas.*extra"),
    ],
)
def test_a_gpu_that_is_asked_for_has_to_work(cupy, name, message, monkeypatch):
    monkeypatch.setitem(sys.modules, "cupy", cupy)
    data = make_data("regression")
    with pytest.raises(RuntimeError, match=message):
        boost(fit_head(data), data, device=name)


@pytest.mark.parametrize(
    ("n_gpus", "name", "data_gpu", "flops", "expected"),
    [
        (3, "auto", None, 1e6, "cpu"),
        (3, "auto", None, 1e13, "cuda:2"),
        (3, "auto", 0, 1e6, "cuda:0"),
        (None, "auto", None, 1e13, "cpu"),
        (3, "cpu", 1, 1e13, "cpu"),
        (3, "cuda", None, 1e6, "cuda:2"),
        (3, "cuda:1", None, 1e6, "cuda:1"),
    ],
)
def test_the_choice_of_device(n_gpus, name, data_gpu, flops, expected, monkeypatch):
    monkeypatch.setitem(sys.modules, "cupy", fake_cupy(n_gpus, current=2))
    assert backend.choose_device(name, data_gpu, flops) == expected


@pytest.mark.parametrize("library", ["nvrtc", "cublas", "cusolver"])
def test_auto_falls_back_from_a_gpu_that_cannot_compute(library, monkeypatch):
    monkeypatch.setitem(sys.modules, "cupy", fake_cupy(1, broken=library))
    monkeypatch.setattr("skboost._utils.backend.GPU_WORTHY_FLOPS", 0)
    data = make_data("regression")
    with pytest.warns(UserWarning, match=f"Using the CPU.*lib{library}"):
        model = boost(fit_head(data), data)
    assert (model.device_, model.status_) == ("cpu", "boosted")


def test_a_fit_counts_on_free_memory_and_gives_it_back(monkeypatch):
    monkeypatch.setitem(sys.modules, "cupy", cupy := fake_cupy(1))
    monkeypatch.setattr(backend.array_api_compat, "array_namespace", lambda _: cupy)
    gpu = SimpleNamespace(mem_info=(2e9, 80e9))
    cupy.cuda.Device.return_value.__enter__.return_value = gpu
    pool = cupy.get_default_memory_pool()
    pool.free_bytes.return_value = 1e9
    with (
        pytest.raises(MemoryError, match=r"has 3\.0 GB"),
        backend.open_backend("cuda:0", 0) as opened,
    ):
        opened.require_memory("This fit", 4e9, "")
    pool.free_all_blocks.assert_called_once()


def test_rows_are_taken_on_the_gpu_that_holds_them(monkeypatch):
    monkeypatch.setattr(blocks.array_api_compat, "is_cupy_array", lambda _: True)
    X = MagicMock()
    blocks.fetch_rows(X, np.array([2, 5]))
    calls = [name for name, *_ in X.mock_calls]
    assert calls[:2] == ["device.__enter__", "__getitem__"]
    assert calls[-1] == "device.__exit__"
