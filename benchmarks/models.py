"""Time the examples' pretrained models beside PyTorch's, and compare their logits: python models.py [workload ...]

The options and the method are those of run.py. It fails if any logit, or the loss after a step of training, differs
from eager PyTorch's by more than 1e-3. GPT-2's peer is the model in `transformers`; ResNet's is made of `torch.nn`.
"""

from __future__ import annotations

import os
import sys
from collections import OrderedDict
from functools import partial
from pathlib import Path

import libraries
import numpy as np
import run
from libraries import LIBRARIES, Library
from PIL import Image
from sklearn.datasets import load_sample_images
from workloads import workload

import tracegrad as tg

sys.path.append(str(Path(__file__).parent.parent))
from examples import gpt2, resnet


def frozen() -> Library:
    """torch.compile for inference: it packs weights once, and folds batch norm into them."""
    os.environ["TORCHINDUCTOR_FREEZING"] = "1"
    return Library(**vars(libraries.inductor()), channels_last=True)


LIBRARIES.update(frozen=frozen, channels_last=lambda: Library(**vars(libraries.torch()), channels_last=True))
model_workload = partial(workload, "models", within=1e-3, compiles_itself=True)


def torch_resnet(weights):
    import torch
    from torch import nn

    class Block(nn.Module):
        def __init__(self, inputs, outputs):
            super().__init__()
            stride = outputs // inputs
            self.conv1, self.bn1 = nn.Conv2d(inputs, outputs, 3, stride, 1, bias=False), nn.BatchNorm2d(outputs)
            self.conv2, self.bn2 = nn.Conv2d(outputs, outputs, 3, 1, 1, bias=False), nn.BatchNorm2d(outputs)
            shortcut = nn.Conv2d(inputs, outputs, 1, stride, bias=False), nn.BatchNorm2d(outputs)
            self.downsample = nn.Sequential(*shortcut) if stride > 1 else nn.Identity()

        def forward(self, x):
            return self.bn2(self.conv2(self.bn1(self.conv1(x)).relu_())).add_(self.downsample(x)).relu_()

    parts = {"conv1": nn.Conv2d(3, 64, 7, 2, 3, bias=False), "bn1": nn.BatchNorm2d(64), "relu": nn.ReLU(inplace=True)}
    parts["pool"] = nn.MaxPool2d(3, 2, 1)
    for stage, (inputs, outputs) in enumerate([(64, 64), (64, 128), (128, 256), (256, 512)], 1):
        parts[f"layer{stage}"] = nn.Sequential(Block(inputs, outputs), Block(outputs, outputs))
    model = nn.Sequential(OrderedDict(parts, mean=nn.AdaptiveAvgPool2d(1), flat=nn.Flatten(), fc=nn.Linear(512, 1000)))
    model.load_state_dict({name: torch.tensor(x) for name, x in weights.items()})
    return model.eval()


def classify(lib, batch):
    photographs = [Image.fromarray(pixels) for pixels in load_sample_images().images]
    images = np.stack([resnet.prepare(photographs[k % 2].rotate(5 * k)) for k in range(batch)]).copy()
    if lib.xp is np:
        return partial(resnet.logits, resnet.load()), (images,)
    import torch

    model = torch_resnet(resnet.load())
    if hasattr(lib, "channels_last"):
        model = model.to(memory_format=torch.channels_last)
        images = images.transpose(0, 2, 3, 1).copy().transpose(0, 3, 1, 2)
    return torch.inference_mode()(lib.jit(model)), (images,)


@model_workload("torch channels_last frozen")
def resnet_one(lib, d):
    return classify(lib, 1)


@model_workload("torch channels_last frozen")
def resnet_batch(lib, d):
    return classify(lib, d.size(16))


def language_model(lib, count):
    """Our weights or PyTorch's model, with dropout off; and some tokens."""
    tokenizer, w = gpt2.load()
    tokens = np.array(tokenizer.encode(gpt2.SAMPLE_TEXT).ids[:count])
    if lib.xp is np:
        return w, tokens
    from transformers import GPT2LMHeadModel, logging

    logging.set_verbosity_error()
    logging.disable_progress_bar()
    return GPT2LMHeadModel.from_pretrained(gpt2.MODEL).eval(), tokens


@model_workload("torch frozen")
def gpt2_forward(lib, d):
    """The logits of 128 tokens."""
    model, tokens = language_model(lib, d.size(128))
    if lib.xp is np:
        return partial(lib.jit(gpt2.logits), model), (tokens,)
    import torch

    return torch.inference_mode()(lib.jit(lambda x: model(x[None], use_cache=False).logits[0])), (tokens,)


@model_workload("torch frozen")
def gpt2_decode(lib, d):
    """One token after 128 that are cached. Ours is compiled for a past of any length, and inductor's for this one."""
    model, tokens = language_model(lib, d.size(128) + 1)
    if lib.xp is np:
        past = gpt2.read_prompt(model, tokens[:-1])[1]
        return (lambda token: gpt2.read_token(model, token, past)[0]), (tokens[-1:],)
    import torch

    with torch.inference_mode():
        past = model(torch.tensor(tokens[None, :-1])).past_key_values
    compiled = lib.jit(lambda token: model(token[None], cache=past).logits[0, 0])

    @torch.inference_mode()
    def step(token):
        scores = compiled(token)
        past.crop(-1)
        return scores

    return step, (tokens[-1:],)


@model_workload("torch inductor")
def gpt2_train(lib, d):
    """A step of AdamW on 128 tokens. The loss that is compared is the second, so it shows the first update."""
    (model, tokens), rate = language_model(lib, d.size(128) + 1), 1e-5
    if lib.xp is np:
        return gpt2.trainer({name: tg.shared(x, borrow=True) for name, x in model.items()}, rate), (tokens,)
    import torch
    from torch.nn.functional import cross_entropy

    optimizer = torch.optim.AdamW(model.parameters(), rate, fused=True)
    loss = lib.jit(lambda x: cross_entropy(model(x[None, :-1], use_cache=False).logits[0], x[1:]))

    def step(tokens):
        optimizer.zero_grad()
        (value := loss(tokens)).backward()
        optimizer.step()
        return value.detach()

    return step, (tokens,)


if __name__ == "__main__":
    sys.exit(run.main(module="models", names=["models"]))
