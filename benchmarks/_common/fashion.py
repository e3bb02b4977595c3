"""Fashion-MNIST as the pooled features of a pretrained ResNet, cached on disk.

The images are by Zalando Research (Xiao, Rasul and Vollgraf, 2017; MIT licence).
"""

import gzip
import os
from pathlib import Path

import numpy as np
from scipy import ndimage
from sklearn.datasets import get_data_home
from tqdm.auto import trange

DEBIAN_FOLDER = "/usr/share/datasets/fashion-mnist"
SIDE = 112  # half the ResNets' own 224 pixels: the source images have only 28
BATCH = 50


def load_images(part):
    """Return the images and labels of ``part``, "train" or "t10k"."""
    folder = Path(os.environ.get("FASHION_MNIST", DEBIAN_FOLDER))
    if not folder.is_dir():
        raise SystemExit(
            f"No Fashion-MNIST in {folder}. Install Debian's dataset-fashion-mnist, or "
            "put the four .gz files of github.com/zalandoresearch/fashion-mnist in a "
            "folder and set FASHION_MNIST to it."
        )

    def read(name, header):
        raw = gzip.decompress((folder / f"{part}-{name}-ubyte.gz").read_bytes())
        return np.frombuffer(raw, dtype=np.uint8, offset=header)

    return read("images-idx3", 16).reshape(-1, 28, 28), read("labels-idx1", 8)


def embed(model_name, images):
    """Return the inputs of the ResNet's last layer, one row per image."""
    import torch
    from transformers import ResNetModel

    model = ResNetModel.from_pretrained(f"microsoft/{model_name}").eval()
    model = model.to(memory_format=torch.channels_last)
    # The ImageNet statistics that the checkpoints were trained with.
    mean = torch.tensor([0.485, 0.456, 0.406]).view(1, 3, 1, 1)
    std = torch.tensor([0.229, 0.224, 0.225]).view(1, 3, 1, 1)
    features = []
    with torch.inference_mode():
        for start in trange(0, len(images), BATCH, desc=model_name):
            grey = torch.tensor(images[start : start + BATCH, None]) / 255
            grey = torch.nn.functional.interpolate(grey, size=SIDE, mode="bilinear")
            pixels = ((grey - mean) / std).contiguous(memory_format=torch.channels_last)
            features.append(model(pixels).pooler_output.flatten(1).numpy())
    return np.concatenate(features)


def load_features(model_name, part, n_images=None, degrees=0):
    """Return float32 features and labels of the first ``n_images`` of ``part``.

    The images are first turned by ``degrees``.
    """
    images, labels = (array[:n_images] for array in load_images(part))
    name = f"{model_name}-{part}-{len(images)}" + f"-{degrees}" * bool(degrees)
    cache = Path(get_data_home(), "skboost", f"{name}.npy")
    if not cache.exists():
        cache.parent.mkdir(exist_ok=True)
        turned = ndimage.rotate(images, degrees, (1, 2), reshape=False, order=1)
        np.save(cache, embed(model_name, turned))
    return np.load(cache), labels.astype(np.int64)
