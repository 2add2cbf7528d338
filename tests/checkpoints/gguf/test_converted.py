"""Files that llama.cpp's converter wrote, against transformers' logits for the models that they came from."""

import pytest
from safetensors.torch import load_file

from forerun.checkpoints.checkpoint import Checkpoint
from forerun.families import FAMILIES
from forerun.runtime.spec import read_spec
from tests.checkpoints.gguf.convert import CHANGES, FOLDER, SCORED, TOKENS
from tests.oracle import assert_close, load, our_logits


@pytest.mark.parametrize("name", CHANGES)
def test_converted_model_gives_the_logits_of_its_original(name, caplog):
    logits = our_logits(load(FOLDER / f"{name}.gguf"), TOKENS)
    assert_close(logits[-SCORED:], load_file(FOLDER / "logits.safetensors")[name])
    assert not caplog.records


def test_every_family_has_a_file():
    families = {read_spec(Checkpoint.open(FOLDER / f"{name}.gguf")).family for name in CHANGES}
    assert families == FAMILIES.keys() - {"qwen4", "qwen4_moe"}  # which llama.cpp does not convert
