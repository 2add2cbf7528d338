"""The real hub client against a mock transport: nothing here opens a socket."""

import errno
import hashlib
import json
import logging
import threading

import httpx2
import huggingface_hub
import numpy as np
import pytest
from gguf import GGMLQuantizationType as Type
from huggingface_hub import constants
from huggingface_hub.utils._http import default_client_factory

from forerun import LLM
from forerun.bench.settings import engine_flags
from forerun.checkpoints.checkpoint import Checkpoint
from forerun.config import EngineConfig
from forerun.errors import ModelError
from tests.checkpoints.gguf.convert import FOLDER
from tests.checkpoints.gguf.writing import write_gguf

REPO, COMMIT = "owner/tiny", "c0ffee" + "0" * 34
SMALL_FILES = {"config.json", "generation_config.json", "tokenizer.json", "tokenizer_config.json"}


class MockHub:
    def __init__(self, files):
        self.files = files
        self.commit = COMMIT
        self.requests = []
        self.downloads = set()
        self.fault = lambda request: None

    def answer(self, request):
        self.requests.append(request)
        if (response := self.fault(request)) is not None:
            return response
        path = request.url.path
        if "/tree/" in path:
            entries = [
                {"type": "file", "path": name, "size": len(data), "oid": hashlib.sha1(data).hexdigest()}
                for name, data in self.files.items()
            ]
            return httpx2.Response(200, json=entries)
        if path.startswith("/api/"):
            siblings = [{"rfilename": name} for name in self.files]
            return httpx2.Response(200, json={"id": REPO, "sha": self.commit, "siblings": siblings})
        name = path.split("/", 5)[-1]
        data = self.files[name]
        tag = hashlib.sha1(data).hexdigest()
        headers = {"X-Repo-Commit": self.commit, "ETag": tag, "Content-Length": str(len(data))}
        if request.method == "GET":
            self.downloads.add(name)
        return httpx2.Response(200, headers=headers, content=data if request.method == "GET" else b"")


@pytest.fixture
def hub(tiny_target, tmp_path, monkeypatch):
    mock = MockHub({path.name: path.read_bytes() for path in tiny_target.iterdir()})
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    transport, hooks = httpx2.MockTransport(mock.answer), default_client_factory().event_hooks
    huggingface_hub.set_client_factory(lambda: httpx2.Client(transport=transport, event_hooks=hooks))
    yield mock
    huggingface_hub.set_client_factory(default_client_factory)


def unplugged(request):
    raise httpx2.ConnectError("Network is unreachable")


def test_open_takes_only_small_files_and_fetch_only_the_weights(hub):
    spare = ["onnx/model.onnx", "onnx/config.json", "original/params.json", "consolidated.safetensors", "a.bin"]
    hub.files |= {name: name.encode() for name in spare}
    checkpoint = Checkpoint.open(REPO)
    assert hub.downloads == SMALL_FILES
    checkpoint.fetch_weights()
    assert hub.downloads == SMALL_FILES | {"model.safetensors"}
    assert (checkpoint.folder / "model.safetensors").read_bytes() == hub.files["model.safetensors"]


def test_the_token_and_the_folder_of_the_settings_serve_every_download(hub, tmp_path):
    config = EngineConfig(model=REPO, tokenizer="owner/words", hf_token="hf_mine", download_dir=tmp_path / "own")
    checkpoint = Checkpoint.of(config)
    checkpoint.fetch_weights()
    assert {request.headers["authorization"] for request in hub.requests} == {"Bearer hf_mine"}
    assert {checkpoint.folder.parents[2], checkpoint.other_tokenizer.parents[2]} == {tmp_path / "own"}
    assert not (tmp_path / "cache").exists()
    assert "hf_mine" not in f"{config} {config.without_secrets()} {checkpoint} {engine_flags(config)}"
    hub.requests.clear()
    assert (Checkpoint.of(config).other_tokenizer, hub.requests) == (checkpoint.other_tokenizer, [])


@pytest.fixture
def sibling_hub(hub, monkeypatch, caplog):
    """Every model's sibling is on this hub, to which the user has logged in."""
    monkeypatch.setattr("forerun.drafters.model_spec.sibling_of", lambda spec: "owner/sibling")
    monkeypatch.setenv("HF_TOKEN", "hf_mine")
    caplog.set_level(logging.INFO, "forerun")
    return hub


@pytest.mark.parametrize("settings", [{}, {"hf_token": "hf_given"}])
def test_a_local_models_sibling_is_announced_and_fetched_without_a_token(sibling_hub, tiny_target, caplog, settings):
    announced = []
    sibling_hub.fault = lambda request: announced.append("Fetching owner/sibling" in caplog.text)
    with LLM(tiny_target, **settings) as llm:
        assert "model" in llm.engine.info.drafters
    assert all(announced) and "model.safetensors" in sibling_hub.downloads
    assert not any("authorization" in request.headers for request in sibling_hub.requests)
    assert caplog.text.count("Fetching") == caplog.text.count("To decline") == 1

    caplog.clear()
    sibling_hub.requests.clear()
    with LLM(tiny_target, **settings) as llm:
        assert "model" in llm.engine.info.drafters
    assert "Fetching" not in caplog.text and not sibling_hub.requests


def test_a_hub_models_sibling_is_fetched_with_the_token(sibling_hub, caplog):
    LLM(REPO).close()
    requests = [request for request in sibling_hub.requests if "sibling" in request.url.path]
    assert {request.headers["authorization"] for request in requests} == {"Bearer hf_mine"}
    assert "Fetching owner/sibling" in caplog.text


@pytest.mark.parametrize("way", ["lookup alone", "offline"])
def test_each_way_to_decline_a_sibling_asks_the_hub_nothing(sibling_hub, tiny_target, monkeypatch, caplog, way):
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", way == "offline")
    LLM(tiny_target, speculative_model="auto" if way == "offline" else "[ngram]").close()
    assert "Fetching" not in caplog.text and not sibling_hub.requests


def test_only_the_shards_that_the_index_names_are_fetched(hub):
    del hub.files["model.safetensors"]
    index = {"weight_map": {"x": "one.safetensors", "y": "two.safetensors"}}
    hub.files |= {f"{name}.safetensors": name.encode() for name in ("one", "two", "stale")}
    hub.files["model.safetensors.index.json"] = json.dumps(index).encode()
    Checkpoint.open(REPO).fetch_weights()
    assert hub.downloads - SMALL_FILES == {"model.safetensors.index.json", "one.safetensors", "two.safetensors"}


def test_cached_model_needs_no_request_and_writes_nothing(hub, tmp_path):
    def stamps():
        return {path: path.lstat().st_mtime_ns for path in tmp_path.rglob("*")}

    first = Checkpoint.open(REPO)
    first.fetch_weights()
    hub.requests.clear()
    before = stamps()
    second = Checkpoint.open(REPO)
    second.fetch_weights()
    assert (second.folder, hub.requests, stamps()) == (first.folder, [], before)


def test_cache_that_holds_only_a_config_is_completed(hub):
    huggingface_hub.hf_hub_download(REPO, "config.json")
    assert (Checkpoint.open(REPO).folder / "tokenizer.json").is_file()


def test_downloading_the_config_again_refreshes_a_cached_model(hub):
    Checkpoint.open(REPO).fetch_weights()
    hub.commit, hub.files["model.safetensors"] = "1" * 40, b"newer"
    assert Checkpoint.open(REPO).folder.name == COMMIT
    huggingface_hub.hf_hub_download(REPO, "config.json")
    checkpoint = Checkpoint.open(REPO)
    checkpoint.fetch_weights()
    assert (checkpoint.folder / "model.safetensors").read_bytes() == b"newer"


def test_cache_that_lacks_only_a_spare_file_works_without_a_network(hub):
    hub.files["merges.txt"] = b"a b"
    huggingface_hub.snapshot_download(REPO, ignore_patterns="merges.txt")
    hub.fault = unplugged
    checkpoint = Checkpoint.open(REPO)
    checkpoint.fetch_weights()
    assert checkpoint.weight_files == ("model.safetensors",)


@pytest.mark.parametrize(
    ("status", "code", "message"),
    [
        (404, "RepoNotFound", "no folder or hub model named owner/tiny"),
        (404, "RevisionNotFound", "no revision 'v2'"),
        (403, "", "refused.*403.*token"),
        (503, "", "503.*later"),
    ],
)
def test_refusal_by_the_hub_is_explained(hub, status, code, message):
    hub.fault = lambda request: httpx2.Response(status, headers={"X-Error-Code": code})
    with pytest.raises(ModelError, match=message):
        Checkpoint.open(REPO, "v2")


def test_gated_model_says_how_to_get_access(hub):
    gate = {"X-Error-Code": "GatedRepo"}
    hub.fault = lambda request: httpx2.Response(401, headers=gate) if "/resolve/" in request.url.path else None
    with pytest.raises(ModelError, match=r"gated.*owner/tiny.*HF_TOKEN"):
        Checkpoint.open(REPO)


def test_missing_network_is_named_at_open_and_at_fetch(hub):
    checkpoint = Checkpoint.open(REPO)
    hub.fault = unplugged
    with pytest.raises(ModelError, match=r"could not be reached.*unreachable"):
        Checkpoint.open("owner/other")
    with pytest.raises(ModelError, match="could not be reached"):
        checkpoint.fetch_weights()


def test_silent_network_is_given_up_on(hub):
    released = threading.Event()
    hub.fault = lambda request: released.wait() and None
    try:
        with pytest.raises(ModelError, match=r"no answer in 0\.05 seconds"):
            Checkpoint.open(REPO, patience=0.05)
    finally:
        released.set()


def test_offline_mode_is_named(hub, monkeypatch):
    def offline(request):
        raise huggingface_hub.errors.OfflineModeIsEnabled

    hub.fault = offline
    with pytest.raises(ModelError, match="HF_HUB_OFFLINE"):
        Checkpoint.open(REPO)


def test_full_disk_names_the_cache(hub, monkeypatch):
    def full(*args, **kwargs):
        raise OSError(errno.ENOSPC, "No space left on device")

    checkpoint = Checkpoint.open(REPO)
    monkeypatch.setattr("forerun.checkpoints.source.snapshot_download", full)
    with pytest.raises(ModelError, match=r"cache: No space left.*HF_HOME"):
        checkpoint.fetch_weights()


@pytest.mark.parametrize("in_config", [None, {"quant_algo": "NVFP4"}, {"quant_method": "modelopt"}])
def test_nvidias_quantized_repo_is_refused_by_name_before_its_weights_download(hub, in_config):
    config = json.loads(hub.files["config.json"]) | {"quantization_config": in_config}
    hub.files["config.json"] = json.dumps(config).encode()
    hub.files["hf_quant_config.json"] = b'{"producer": {"name": "modelopt"}, "quantization": {"quant_algo": "NVFP4"}}'
    for _ in ("from the hub", "from the cache"):
        with pytest.raises(ModelError, match=r"NVIDIA's ModelOpt \(NVFP4.*16-bit"):
            Checkpoint.open(REPO)
    assert "model.safetensors" not in hub.downloads


def test_repo_of_pickles_is_refused_before_its_weights_download(hub):
    hub.files["pytorch_model.bin"] = hub.files.pop("model.safetensors")
    with pytest.raises(ModelError, match="pickle"):
        Checkpoint.open(REPO)
    assert "pytorch_model.bin" not in hub.downloads


@pytest.fixture
def gguf_hub(hub, tiny_target, tmp_path):
    """A repository with only GGUF files, of which Q8_0 is split."""
    whole = write_gguf(tmp_path / "whole.gguf", tiny_target).read_bytes()
    hub.files = {f"{name}.gguf": whole for name in ("tiny.Q4_K_M", "tiny-UD-Q4_K_M", "tiny.BF16", "mmproj-F16")}
    write_gguf(tmp_path / "tiny-q8_0.gguf", tiny_target, parts=2)
    hub.files |= {f"Q8_0/{path.name}": path.read_bytes() for path in tmp_path.glob("tiny-q8_0-*")}
    hub.files[".gitattributes"] = b"*.gguf filter=lfs"
    return hub


@pytest.mark.parametrize(
    ("label", "files"),
    [
        ("", ["tiny.Q4_K_M.gguf"]),
        (":q4_k_m", ["tiny.Q4_K_M.gguf"]),
        (":UD-Q4_K_M", ["tiny-UD-Q4_K_M.gguf"]),
        (":tiny.BF16.gguf", ["tiny.BF16.gguf"]),
        (":Q8_0", ["Q8_0/tiny-q8_0-00001-of-00002.gguf", "Q8_0/tiny-q8_0-00002-of-00002.gguf"]),
    ],
)
def test_label_fetches_only_its_own_gguf_files(gguf_hub, label, files, caplog):
    assert Checkpoint.open(REPO + label).config["hidden_size"] == 64
    assert gguf_hub.downloads == {".gitattributes", *files}
    assert not [record for record in caplog.records if record.levelname == "WARNING"]


@pytest.mark.parametrize("host", ["hf.co/", "huggingface.co/", "https://huggingface.co/"])
@pytest.mark.parametrize(("label", "file"), [(":Q8_0", "Q8_0"), (":latest", "Q4_K_M"), ("", "Q4_K_M")])
def test_the_hubs_address_may_stand_before_a_name(gguf_hub, host, label, file):
    files = Checkpoint.open(host + REPO + label).weight_files
    assert all(REPO in request.url.path and ".co" not in request.url.path for request in gguf_hub.requests)
    assert file in files[0].upper()


def test_cached_label_needs_no_request_and_another_label_is_still_fetched(gguf_hub):
    first = Checkpoint.open(f"{REPO}:Q8_0").gguf
    gguf_hub.requests.clear()
    assert (Checkpoint.open(f"{REPO}:Q8_0").gguf, gguf_hub.requests) == (first, [])
    assert Checkpoint.open(f"{REPO}:Q8_0", COMMIT).gguf == first
    Checkpoint.open(f"{REPO}:UD-Q4_K_M")
    assert Checkpoint.open(f"{REPO}:Q4_K_M").weight_files == ("tiny.Q4_K_M.gguf",)


def test_cached_drafter_does_not_stand_in_for_the_model_with_its_label(gguf_hub):
    gguf_hub.files["dflash-BF16.gguf"] = gguf_hub.files["tiny.BF16.gguf"]
    assert Checkpoint.open(f"{REPO}:dflash-BF16").weight_files == ("dflash-BF16.gguf",)
    assert Checkpoint.open(f"{REPO}:BF16").weight_files == ("tiny.BF16.gguf",)


def test_cached_gguf_is_found_without_a_label_or_a_network(gguf_hub):
    first = Checkpoint.open(REPO)
    gguf_hub.fault = unplugged
    assert Checkpoint.open(REPO).weight_files == first.weight_files


def test_unknown_label_is_refused_with_the_files_that_there_are(gguf_hub):
    with pytest.raises(ModelError, match=r"no GGUF file with the label F16.*tiny\.BF16\.gguf, tiny\.Q4_K_M"):
        Checkpoint.open(f"{REPO}:F16")
    assert gguf_hub.downloads == {".gitattributes"}


def test_gguf_of_another_architecture_is_refused_from_its_first_bytes(gguf_hub):
    gguf_hub.files["tiny.Q4_K_M.gguf"] = gguf_hub.files["tiny.Q4_K_M.gguf"].replace(b"llama", b"mamba", 1)
    with pytest.raises(ModelError, match="architecture 'mamba'"):
        Checkpoint.open(REPO)
    assert all("range" in request.headers for request in gguf_hub.requests if request.url.path.endswith(".gguf"))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"metadata": {"llama.rope.scaling.type": "other"}}, "rope.scaling.type"),
        ({"metadata": {"llama.attention.layer_norm_rms_epsilon": None}, "parts": 2}, "lacks .*epsilon"),
        ({"edit": lambda tensors: tensors | {"last": (np.zeros((1, 292), np.uint8), Type.Q8_K)}, "parts": 2}, "Q8_K"),
    ],
)
def test_gguf_that_its_header_rules_out_is_not_downloaded(hub, tiny_target, tmp_path, monkeypatch, changes, message):
    monkeypatch.setattr("forerun.checkpoints.source._PEEKED_BYTES", 1000)
    write_gguf(tmp_path / "tiny.gguf", tiny_target, **changes)
    hub.files = {path.name: path.read_bytes() for path in tmp_path.glob("tiny*.gguf")} | {".gitattributes": b"*"}
    with pytest.raises(ModelError, match=message):
        Checkpoint.open(REPO)
    assert all("range" in request.headers for request in hub.requests if request.url.path.endswith(".gguf"))


@pytest.mark.parametrize("serves_ranges", [True, False])
def test_gguf_from_the_hub_has_the_rotary_factors_of_its_tensors(gguf_hub, serves_ranges):
    gguf_hub.files["tiny.Q4_K_M.gguf"] = (FOLDER / "lfm3.gguf").read_bytes()
    gguf_hub.fault = lambda request: None if serves_ranges or "range" not in request.headers else httpx2.Response(416)
    assert Checkpoint.open(REPO).config == Checkpoint.open(FOLDER / "lfm3.gguf").config


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("./no/such", "no folder"),
        ("/no/such", "no folder"),
        ("~models/tiny", "no folder"),
        ("", "empty"),
        ("tiny.Q4_0.gguf", "no file tiny.Q4_0.gguf"),
    ],
)
def test_name_that_cannot_be_a_hub_id_fails_without_a_request(hub, name, message):
    with pytest.raises(ModelError, match=message):
        Checkpoint.open(name)
    assert not hub.requests


def test_file_in_place_of_a_folder_is_refused(tiny_target):
    with pytest.raises(ModelError, match="Give the folder"):
        Checkpoint.open(tiny_target / "model.safetensors")


def test_revision_of_a_folder_is_not_ignored(tiny_target):
    with pytest.raises(ModelError, match="no revisions"):
        Checkpoint.open(tiny_target, "main")
