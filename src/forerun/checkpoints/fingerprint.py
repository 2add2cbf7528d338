"""Tells one model's weights from another's without reading them all."""

import hashlib

from forerun.checkpoints.checkpoint import Checkpoint
from forerun.checkpoints.names import short_name
from forerun.checkpoints.safetensors import list_tensors

_SAMPLE_BYTES = 1024


def fingerprint(checkpoint: Checkpoint) -> str:
    """A hash of each tensor's name, shape and middle bytes. It fetches the weights if need be.

    Renaming a model or dividing it among other files keeps it. Fine-tuning it, adding an adapter or saving it in
    another type does not.
    """
    checkpoint.fetch_weights()
    samples = []
    for path in checkpoint.weight_paths:
        gguf = checkpoint.gguf
        tensors = [each for each in gguf.tensors.values() if each.path == path] if gguf else list(list_tensors(path))
        with open(path, "rb") as file:
            for tensor in tensors:
                file.seek(middle := (tensor.start + tensor.end) // 2)
                label = f"{short_name(tensor.name)} {list(tensor.shape)} "
                samples.append(label.encode() + file.read(min(_SAMPLE_BYTES, tensor.end - middle)))
    return hashlib.sha256(b"".join(sorted(samples))).hexdigest()[:32]
