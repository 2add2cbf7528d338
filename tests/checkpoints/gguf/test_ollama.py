"""Models under Ollama's names, in a folder that is laid out as Ollama's."""

import hashlib
import json

import pytest

from forerun import LLM, SamplingParams
from forerun.checkpoints.checkpoint import Checkpoint
from forerun.checkpoints.gguf import ollama
from forerun.errors import ModelError
from tests.checkpoints.gguf.writing import write_gguf

TINY = "registry.ollama.ai/library/tiny/latest"


@pytest.fixture(scope="module")
def weights(tiny_target, tmp_path_factory):
    return write_gguf(tmp_path_factory.mktemp("weights") / "tiny.gguf", tiny_target).read_bytes()


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("OLLAMA_MODELS", str(tmp_path))
    return tmp_path


def store(folder, place, **layers):
    """Returns the manifest."""
    manifest, listed = folder / "manifests" / place, []
    for each in (manifest.parent, folder / "blobs"):
        each.mkdir(parents=True, exist_ok=True)
    for kind, data in layers.items():
        digest = hashlib.sha256(data).hexdigest()
        (folder / "blobs" / f"sha256-{digest}").write_bytes(data)
        listed.append({"mediaType": f"application/vnd.ollama.image.{kind}", "digest": f"sha256:{digest}"})
    manifest.write_text(json.dumps({"schemaVersion": 2, "layers": listed}))
    return manifest


@pytest.mark.parametrize(
    ("name", "place"),
    [
        ("tiny", TINY),
        ("library/tiny:latest", TINY),
        ("Tiny:1b-q4_k_m", "registry.ollama.ai/library/tiny/1b-q4_K_M"),
        ("me/tiny:v1.5", "registry.ollama.ai/me/tiny/v1.5"),
        ("hf.co/owner/Tiny-GGUF:Q8_0", "hf.co/owner/Tiny-GGUF/Q8_0"),
    ],
)
def test_name_finds_the_weights_in_its_own_manifest(folder, name, place):
    store(folder, "registry.ollama.ai/library/tiny/other", model=b"other")
    store(folder, place, template=b"{{ .Prompt }}", model=b"own", projector=b"for images")
    assert ollama.find_weights(f"ollama:{name}").read_bytes() == b"own"


def test_without_the_variable_a_users_folder_comes_before_that_of_the_service(tmp_path, monkeypatch):
    monkeypatch.delenv("OLLAMA_MODELS", raising=False)
    monkeypatch.setattr(ollama, "_FOLDERS", [str(tmp_path / owner) for owner in ("user", "nobody", "service")])
    store(tmp_path / "service", TINY, model=b"service")
    assert ollama.find_weights("ollama:tiny").read_bytes() == b"service"
    store(tmp_path / "user", TINY, model=b"user")
    assert ollama.find_weights("ollama:tiny").read_bytes() == b"user"


def test_model_writes_the_text_of_its_original_and_leaves_ollamas_files_alone(folder, weights, tiny_target):
    def answer(model):
        with LLM(model, speculative_model=None, dtype="float32") as llm:
            greedy = SamplingParams(temperature=0, max_tokens=8)
            return llm.chat([{"role": "user", "content": "what is it"}], greedy)[0].outputs[0].token_ids

    store(folder, TINY, model=weights)
    before = {path: path.stat().st_mtime_ns for path in folder.rglob("*")}
    assert answer("ollama:tiny") == answer(str(tiny_target))
    assert {path: path.stat().st_mtime_ns for path in folder.rglob("*")} == before


def test_parameters_for_sampling_are_the_defaults_and_the_rest_is_named(folder, weights, caplog):
    parameters = {"temperature": 0.6, "repeat_penalty": 1.05, "stop": ["<|im_end|>", "User:"], "num_ctx": 8192}
    store(folder, TINY, model=weights, params=json.dumps(parameters).encode(), system=b"Be brief.")
    assert Checkpoint.open("ollama:tiny").generation_config == {"temperature": 0.6, "repetition_penalty": 1.05}
    assert "ollama:tiny: system prompt, num_ctx, stop 'User:'." in caplog.text


@pytest.mark.parametrize("name", ["tiny:9b", "", "../library/tiny", "*"])
def test_unknown_name_is_refused_with_the_models_that_there_are(folder, name):
    store(folder, TINY, model=b"")
    with pytest.raises(ModelError, match=r"It has tiny:latest\. .*ollama pull"):
        Checkpoint.open(f"ollama:{name}")


@pytest.mark.parametrize(
    ("layers", "message"),
    [({"model": b"GGUF", "adapter": b"LoRA"}, "has an adapter"), ({}, "cloud"), ({"model": b"text"}, "not a GGUF")],
)
def test_model_that_is_not_one_gguf_file_is_refused(folder, layers, message):
    store(folder, TINY, **layers)
    with pytest.raises(ModelError, match=message):
        Checkpoint.open("ollama:tiny")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('{"layers": [', "not valid JSON"),
        ('{"layers": ["a"]}', "layers in .* must be a list of objects"),
        ('{"layers": [{"digest": "sha256:../../model"}]}', "digest in .* must be"),
        (json.dumps({"layers": [{"mediaType": "model", "digest": "sha256:" + 64 * "0"}]}), "incomplete.*ollama pull"),
    ],
)
def test_damaged_manifest_is_named(folder, text, message):
    store(folder, TINY).write_text(text)
    with pytest.raises(ModelError, match=message):
        Checkpoint.open("ollama:tiny")
