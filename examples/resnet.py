"""Classify a photograph with ResNet-18.

The weights are timm's (Ross Wightman, Apache 2.0), trained on ImageNet, and the first run downloads their 47 MB. The
default photograph is scikit-learn's china.jpg, by danielbuechele on Flickr (CC BY 2.0).
"""

import argparse
import json
from pathlib import Path

import numpy as np
from huggingface_hub import hf_hub_download
from PIL import Image, ImageOps
from sklearn.datasets import load_sample_image

import tracegrad as tg

MODEL = "timm/resnet18.a1_in1k"
SIZE, CROP = 224, 0.95
MEAN, SPREAD = np.float32([0.485, 0.456, 0.406]), np.float32([0.229, 0.224, 0.225])


def load():
    return tg.load(hf_hub_download(MODEL, "model.safetensors"))


def class_names():
    """timm's files do not name ImageNet's classes, but this model's do."""
    names = json.loads(Path(hf_hub_download("microsoft/resnet-50", "config.json")).read_text())["id2label"]
    return [names[str(i)] for i in range(len(names))]


def prepare(photograph):
    """The middle of the photograph, as (3, SIZE, SIZE) with the statistics that the model was trained on."""
    upright = ImageOps.exif_transpose(photograph).convert("RGB")
    square = ImageOps.fit(upright, (SIZE, SIZE), Image.Resampling.BICUBIC, bleed=(1 - CROP) / 2)
    return ((np.asarray(square, np.float32) / 255 - MEAN) / SPREAD).transpose(2, 0, 1)


def normalized_conv(w, conv, norm, x, stride=1):
    x = tg.nn.conv(x, w[f"{conv}.weight"], stride=stride, padding="half")
    running = w[f"{norm}.running_mean"], w[f"{norm}.running_var"]
    return tg.nn.batch_norm(x, w[f"{norm}.weight"], w[f"{norm}.bias"], running, training=False)[0]


def block(w, name, x, stride):
    y = tg.nn.relu(normalized_conv(w, f"{name}.conv1", f"{name}.bn1", x, stride))
    y = normalized_conv(w, f"{name}.conv2", f"{name}.bn2", y)
    if stride > 1:
        x = normalized_conv(w, f"{name}.downsample.0", f"{name}.downsample.1", x, stride)
    return tg.nn.relu(x + y)


@tg.jit
def logits(w, images):
    x = tg.nn.relu(normalized_conv(w, "conv1", "bn1", images, stride=2))
    x = tg.nn.pool(x, (3, 3), stride=2, padding=1)
    for stage in (1, 2, 3, 4):
        x = block(w, f"layer{stage}.0", x, stride=1 if stage == 1 else 2)
        x = block(w, f"layer{stage}.1", x, stride=1)
    return x.mean(axis=(2, 3)) @ w["fc.weight"].T + w["fc.bias"]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("photograph", nargs="?", help="an image file")
    parser.add_argument("--top", type=int, default=5, help="how many classes to list")
    options = parser.parse_args()
    try:
        path = options.photograph
        image = prepare(Image.open(path) if path else Image.fromarray(load_sample_image("china.jpg")))
    except OSError as error:
        parser.error(str(error))

    chances, names = tg.nn.softmax(logits(load(), image[None])[0]), class_names()
    print(path or "china.jpg, by danielbuechele on Flickr (CC BY 2.0)")
    for index in np.argsort(-chances)[: options.top]:
        print(f"{chances[index]:6.1%}  {names[index]}")


if __name__ == "__main__":
    main()
