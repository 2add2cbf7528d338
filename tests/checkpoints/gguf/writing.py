"""Writes a tiny Llama as GGUF, with the gguf package."""

import json

import gguf
import numpy as np
from safetensors.numpy import load_file

Type = gguf.GGMLQuantizationType


def write_gguf(path, folder, kind=Type.F32, parts=1, metadata=None, edit=lambda tensors: tensors):
    """`folder` holds a tiny Llama. `metadata` adds or changes keys, or drops them with None."""
    config = json.loads((folder / "config.json").read_text())
    tensors = edit(dict(_tensors(folder, config)))
    return write_tensors(path, "llama", _metadata(folder, config) | (metadata or {}), tensors, kind, parts)


def write_tensors(path, architecture, metadata, tensors, kind=Type.F32, parts=1):
    writer = gguf.GGUFWriter(path, architecture, split_max_tensors=-(-len(tensors) // parts) if parts > 1 else 0)
    for key, value in metadata.items():
        if value is not None:
            writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    for name, tensor in tensors.items():
        if isinstance(tensor, tuple):  # bytes and their type
            writer.add_tensor(name, tensor[0], raw_dtype=tensor[1])
        else:
            own = kind if tensor.ndim == 2 else Type.F32
            writer.add_tensor(name, gguf.quantize(tensor, own), raw_dtype=own)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path if parts == 1 else path.with_name(f"{path.stem}-00001-of-{parts:05}.gguf")


def _tensors(folder, config):
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    half = config["hidden_size"] // config["num_attention_heads"] // 2
    for name, tensor in sorted(load_file(folder / "model.safetensors").items()):
        if name.endswith(("q_proj.weight", "k_proj.weight")):
            tensor = tensor.reshape(-1, 2, half, tensor.shape[1]).swapaxes(1, 2).reshape(tensor.shape)
        yield names.get_name(name, [".weight"]), np.ascontiguousarray(tensor)


def _metadata(folder, config):
    tokenizer = json.loads((folder / "tokenizer.json").read_text())
    vocabulary, added = tokenizer["model"]["vocab"], {token["content"] for token in tokenizer["added_tokens"]}
    tokens = sorted(vocabulary, key=vocabulary.get)
    return {
        "llama.block_count": config["num_hidden_layers"],
        "llama.context_length": config["max_position_embeddings"],
        "llama.embedding_length": config["hidden_size"],
        "llama.feed_forward_length": config["intermediate_size"],
        "llama.attention.head_count": config["num_attention_heads"],
        "llama.attention.head_count_kv": config["num_key_value_heads"],
        "llama.attention.layer_norm_rms_epsilon": config["rms_norm_eps"],
        "tokenizer.ggml.model": "gpt2",
        "tokenizer.ggml.pre": "gpt-2",
        "tokenizer.ggml.tokens": tokens,
        "tokenizer.ggml.token_type": [3 if token in added else 1 for token in tokens],
        "tokenizer.ggml.merges": [" ".join(pair) for pair in tokenizer["model"]["merges"]],
        "tokenizer.ggml.bos_token_id": config["bos_token_id"],
        "tokenizer.ggml.eos_token_id": config["eos_token_id"],
        "tokenizer.chat_template": json.loads((folder / "tokenizer_config.json").read_text())["chat_template"],
    }
