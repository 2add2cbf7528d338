"""Tiny random targets and published drafters, rebuilt from what `record.py` stored.

That is each config, the names and shapes of the tensors, and the logits of the authors' code. A weight follows from its
name alone.
"""

import json
import zlib
from pathlib import Path

import numpy as np
import torch
from safetensors.torch import load_file, save_file

from tests.tiny import VOCAB_SIZE, write_tiny_tokenizer

LAYOUTS, RECORDED = Path(__file__).with_name("layouts.json"), Path(__file__).with_name("recorded.safetensors")
PROMPT = np.random.RandomState(0).randint(3, VOCAB_SIZE, 40).tolist()
FORCED = 77
TEXT = PROMPT + [FORCED] * 21
"""A logit bias makes any target write this. The recorded logits are those of three guesses after it."""


def weight(name, shape):
    noise = torch.from_numpy(np.random.RandomState(zlib.crc32(name.encode())).standard_normal(shape)).float()
    if name.endswith("_codebook"):
        return noise
    if name.endswith("base_kernel"):
        return 0.7 * noise
    if len(shape) > 1:
        return noise * (2 if name.endswith(("q_proj.weight", "lm_head.weight")) else 1) / shape[-1] ** 0.5
    return 0.3 * noise + (0 if name.endswith(("bias", "A_log")) else 1)


def write(folder, layout, target=None, lists=None):
    """`target` is the folder of the one that its config names, and `lists` are its tensors of whole numbers."""
    folder.mkdir(parents=True, exist_ok=True)
    salt = "draft " if target else ""
    tensors = {name: weight(salt + name, shape) for name, shape in layout["shapes"].items()}
    save_file(tensors | (lists or {}), folder / "model.safetensors", metadata={"format": "pt"})
    (folder / "config.json").write_text(json.dumps(layout["config"]).replace('"TARGET"', json.dumps(str(target))))
    if not target:
        write_tiny_tokenizer(folder)
    return folder


class Case:
    def __init__(self, folder, name):
        layouts, recorded = json.loads(LAYOUTS.read_text()), load_file(RECORDED)
        layout = layouts["drafters"][name]
        self.target = write(folder / "target", layouts["targets"][layout["target"]])
        lists = {key.partition("/")[2]: value for key, value in recorded.items() if key.startswith(f"{name}/")}
        self.drafter = write(folder / "drafter", layout, self.target, lists) if "config" in layout else "auto"
        self.path, self.logits = tuple(layout["path"]), recorded[name]


def names():
    return list(json.loads(LAYOUTS.read_text())["drafters"])
