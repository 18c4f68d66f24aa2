import re

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from PIL import Image
from sklearn.datasets import load_sample_images

from examples import resnet
from tests.test_examples import run


def windows(x, size, stride):
    padded = np.pad(x, [(0, 0), *[(size // 2, size // 2)] * 2])
    return sliding_window_view(padded, (size, size), (1, 2))[:, ::stride, ::stride]


def exact_logits(w, image):
    """By NumPy alone, in float64."""

    def layer(x, conv, norm, stride=1):
        filters, names = w[f"{conv}.weight"], ("weight", "bias", "running_mean", "running_var")
        scale, bias, mean, variance = (w[f"{norm}.{name}"][:, None, None].astype(float) for name in names)
        y = np.tensordot(filters, windows(x, filters.shape[-1], stride), [(1, 2, 3), (0, 3, 4)])
        return (y - mean) / np.sqrt(variance + 1e-5) * scale + bias

    x = windows(layer(image.astype(float), "conv1", "bn1", 2).clip(0), 3, 2).max((3, 4))
    for name in (f"layer{stage}.{block}." for stage in (1, 2, 3, 4) for block in (0, 1)):
        shrinks = name + "downsample.0.weight" in w
        y = layer(layer(x, name + "conv1", name + "bn1", 1 + shrinks).clip(0), name + "conv2", name + "bn2")
        x = (y + (layer(x, name + "downsample.0", name + "downsample.1", 2) if shrinks else x)).clip(0)
    return w["fc.weight"] @ x.mean((1, 2)) + w["fc.bias"]


def test_the_logits_of_a_batch():
    w, images = resnet.load(), np.stack([resnet.prepare(Image.fromarray(x)) for x in load_sample_images().images])
    logits = resnet.logits(w, images)
    assert logits.dtype == np.float32
    np.testing.assert_allclose(logits, [exact_logits(w, image) for image in images], rtol=0, atol=1e-4)


def test_it_sees_a_palace():
    output = run("examples/resnet.py").stdout
    assert "CC BY 2.0" in output
    assert {"palace", "monastery", "castle"} < set(re.findall(r"%  (.*)", output))


def test_any_kind_of_photograph_is_turned_upright(tmp_path):
    photograph, exif = Image.fromarray(load_sample_images().images[0]), Image.Exif()
    exif[0x0112] = 6  # to be turned clockwise
    photograph.rotate(90, expand=True).convert("RGBA").save(tmp_path / "turned.png", exif=exif)
    np.testing.assert_array_equal(resnet.prepare(Image.open(tmp_path / "turned.png")), resnet.prepare(photograph))
