"""Writes `converted/`: a tiny drafter of each kind from llama.cpp's converter.

Usage: python -m tests.drafters.published.convert LLAMA_CPP_SOURCE
"""

import json
import sys
import tempfile
from pathlib import Path
from unittest import mock

from safetensors.torch import load_file, save_file

from tests.drafters.published.cases import Case
from tests.tiny import VOCAB_SIZE

FOLDER = Path(__file__).with_name("converted")
ARCHITECTURES = {
    "eagle3-original": "LlamaForCausalLM",
    "eagle3-norm-all": "Eagle3Speculator",
    "dflash-sliding": "DFlashDraftModel",
    "dflash-gemma4": "DFlashDraftModel",
    "dflash2-original": "DFlash2DraftModel",
    "dspark-speculators": "DSparkSpeculator",
    "assistant": "Gemma4AssistantForCausalLM",
    "mtp-qwen3_5": "Qwen3_5ForCausalLM",
}
_TARGETS = {"llama": "LlamaForCausalLM", "gemma4_text": "Gemma4ForCausalLM"}


def rounded_case(folder, name):
    """Its drafter has only weights that float16 holds."""
    case = Case(folder, name)
    path = (case.target if case.drafter == "auto" else case.drafter) / "model.safetensors"
    tensors = load_file(path).items()
    save_file({key: each.half().float() if each.is_floating_point() else each.clone() for key, each in tensors}, path)
    return case


def _complete_config(folder, architecture=None):
    config = json.loads((folder / "config.json").read_text())
    config["architectures"] = [architecture or _TARGETS.get(config["model_type"])]
    if "dflash_config" in config:  # the authors' choice for two layers, which the converter does not make
        config["dflash_config"].setdefault("target_layer_ids", [1, 5])
    (folder / "config.json").write_text(json.dumps(config))


def _list_tokens(converter):
    converter.gguf_writer.add_tokenizer_model("none")
    converter.gguf_writer.add_token_list([str(token) for token in range(VOCAB_SIZE)])


def main(source):
    sys.path[:0] = [str(source / "gguf-py"), str(source)]
    import conversion
    import gguf

    for name, architecture in ARCHITECTURES.items():
        with tempfile.TemporaryDirectory() as folder:
            case = rounded_case(Path(folder), name)
            own = case.target if case.drafter == "auto" else case.drafter
            _complete_config(case.target)
            _complete_config(own, architecture)
            listed = {"model": {"vocab": [""] * VOCAB_SIZE}, "added_tokens": []}  # Gemma's converter counts them
            (own / "tokenizer.json").write_text(json.dumps(listed))
            converter = conversion.get_model_class(architecture)
            converter.mtp_only = own == case.target
            for each in (*_TARGETS.values(), "Qwen3_5ForCausalLM"):
                mock.patch.object(conversion.get_model_class(each), "set_vocab", _list_tokens).start()
            path = FOLDER / f"{name}.gguf"
            converter(own, gguf.LlamaFileType.MOSTLY_F16, path, model_name=name, target_model_dir=case.target).write()


if __name__ == "__main__":
    main(Path(sys.argv[1]))
