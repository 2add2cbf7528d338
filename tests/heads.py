"""Heads for tiny targets."""

import numpy as np
import torch
from safetensors.torch import load_file, save_file

from forerun.checkpoints.checkpoint import Checkpoint
from forerun.config import EngineConfig
from forerun.drafters.head.continuations import PADDING
from forerun.drafters.head.folder import VOCABULARY, Head, write_head
from forerun.drafters.head.network import HeadSpec
from forerun.ops import create_ops
from forerun.paging.layout import CacheSizes
from forerun.runtime.cache import KVCache
from forerun.runtime.loader import load_model
from forerun.runtime.runner import Runner
from forerun.runtime.spec import read_spec
from forerun.training.offline import train
from forerun.training.settings import TrainingSettings
from tests.tiny import write_tiny_model


def padded(texts):
    return np.array([[PADDING] * (max(map(len, texts)) - len(text)) + text for text in texts])


def train_head(target, output, **settings):
    settings = {"tokens": 12_000, "epochs": 3, "teacher_quantization": "none"} | settings
    return train(EngineConfig(model=str(target)), TrainingSettings(output=output, **settings))


def write_random_head(folder, target, vocabulary=range(0, 320, 2), exit_layer=0):
    checkpoint = Checkpoint.open(target)
    sizes = read_spec(checkpoint)
    small = {"width": 8, "blocks": 1, "vocabulary": len(vocabulary), "exit_layer": exit_layer}
    spec = HeadSpec(hidden_size=sizes.hidden_size, taps=(1, sizes.layers), **small)
    random = torch.Generator().manual_seed(0)
    tensors = {name: 0.3 * torch.randn(size, generator=random) for name, size in (spec.matrices | spec.vectors).items()}
    folder.mkdir(parents=True, exist_ok=True)
    write_head(folder, Head(spec, tensors | {VOCABULARY: torch.tensor(vocabulary)}), checkpoint, {})
    return folder


def write_exact_model(folder):
    """Its bytes, and so its fingerprint, are the same on every machine, which those of random numbers are not."""
    write_tiny_model(folder, hidden_size=16, intermediate_size=32)
    tensors = load_file(folder / "model.safetensors")
    for salt, name in enumerate(sorted(tensors)):
        steps = torch.arange(tensors[name].numel()) + salt
        tensors[name] = ((steps * steps * 37 % 1021 - 510) / 1024).view(tensors[name].shape)
    save_file(tensors, folder / "model.safetensors")
    return folder


def load_runner(folder, pages=32):
    ops = create_ops(device="cpu")
    model = load_model(Checkpoint.open(folder), ops, "float32")
    sizes = CacheSizes(pages, model.spec.window, pages, states=1)
    return Runner(model, KVCache(ops, model.spec, sizes, "float32"))
