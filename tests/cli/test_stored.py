"""`pull`, `list` and `rm`, on a mock hub and on caches in a temporary folder."""

import json
import re
import shutil

import pytest
from rich.filesize import decimal

from forerun import LLM
from forerun.checkpoints.cache import keys, origin
from forerun.checkpoints.cache.file import Entry, write_entry
from forerun.checkpoints.checkpoint import Checkpoint
from forerun.checkpoints.fingerprint import fingerprint
from forerun.drafters.siblings import GENERAL_DRAFTER
from forerun.training.folders import claim, dataset_folder
from tests.checkpoints.gguf.test_ollama import TINY, store
from tests.checkpoints.gguf.writing import write_gguf
from tests.checkpoints.test_lora import QUERY, random, write_adapter
from tests.checkpoints.test_source import REPO, SMALL_FILES, unplugged
from tests.checkpoints.test_source import gguf_hub as gguf_hub
from tests.checkpoints.test_source import hub as hub
from tests.heads import write_random_head
from tests.tiny import write_tiny_model


@pytest.fixture(autouse=True)
def cache(hub, tmp_path, monkeypatch):
    """Forerun's own. The hub's is `tmp_path / "cache"`."""
    monkeypatch.setenv("FORERUN_CACHE", str(tmp_path / "forerun"))
    return tmp_path / "forerun"


def start(model):
    LLM(model, speculative_model=None).close()


def listed(forerun):
    header, *rows = (re.split(r" {2,}", line.strip()) for line in forerun("list").out.splitlines())
    assert header == ["MODEL", "FILES", "PACKED", "HEAD"]
    return {name: sizes for name, *sizes in rows}


def size(paths):
    return decimal(sum(path.stat().st_size for path in paths if path.is_file()))


def packed(cache):
    return set(cache.glob("packed/*.packed"))


def add_head(cache, model):
    return write_random_head(cache / "heads" / fingerprint(Checkpoint.open(model)), model)


def test_after_pull_a_model_starts_offline_with_its_drafter(forerun, hub, cache, monkeypatch):
    monkeypatch.setattr("forerun.drafters.model_spec.sibling_of", lambda spec: "owner/sibling")
    hub.files["onnx/model.onnx"] = b"of no use"
    ended = forerun("pull", REPO)
    assert (ended.status, [line.split()[0] for line in ended.out.splitlines()]) == (0, [REPO, "owner/sibling"])
    assert hub.downloads == SMALL_FILES | {"model.safetensors"} and not packed(cache)
    hub.fault = unplugged
    with LLM(REPO) as llm:
        assert "model" in llm.engine.info.drafters


def test_pull_fails_until_it_has_the_general_drafter(forerun, hub, monkeypatch):
    monkeypatch.setattr("forerun.drafters.siblings._GENERAL_LEAST_WEIGHTS", 0)
    monkeypatch.setattr("forerun.ops.platform.HostPlatform.general_drafter_bytes", 0)
    hub.fault = lambda request: unplugged(request) if GENERAL_DRAFTER in request.url.path else None
    ended = forerun("pull", REPO)
    assert ended.status == 1 and f"its drafter {GENERAL_DRAFTER} could not be fetched" in ended.err
    hub.fault = lambda request: None
    assert forerun("pull", REPO).status == 0
    hub.fault = unplugged
    with LLM(REPO) as llm:
        assert "model" in llm.engine.info.drafters


def test_pull_can_decline_the_drafter_and_refuses_what_cannot_run_before_its_weights(forerun, hub, monkeypatch):
    monkeypatch.setattr("forerun.drafters.model_spec.sibling_of", lambda spec: "owner/sibling")
    assert forerun("pull", REPO, "--speculative-model", "none").status == 0
    assert list(listed(forerun)) == [REPO]
    hub.downloads.clear()
    hub.files["config.json"] = json.dumps({"model_type": "odd", "architectures": ["OddForCausalLM"]}).encode()
    ended = forerun("pull", "owner/odd")
    assert ended.status == 1 and "llama" in ended.err and "model.safetensors" not in hub.downloads


def test_pull_fetches_an_encoders_modules(forerun, hub):
    modules = [("", "Transformer"), ("1_Pooling", "Pooling")]
    listing = [{"path": path, "type": f"sentence_transformers.models.{kind}"} for path, kind in modules]
    hub.files |= {"modules.json": json.dumps(listing).encode(), "1_Pooling/config.json": b"{}"}
    hub.files["config.json"] = json.dumps({"model_type": "bert", "architectures": ["BertModel"]}).encode()
    assert forerun("pull", REPO).status == 0 and hub.downloads == set(hub.files)


def test_list_has_the_sizes_of_each_models_files_packed_weights_and_head(forerun, hub, cache, tmp_path):
    assert listed(forerun) == {}
    start(REPO)
    of_hub, head, own = packed(cache), add_head(cache, REPO), write_tiny_model(tmp_path / "own", seed=2)
    start(own)
    hub.requests.clear()
    assert listed(forerun) == {
        REPO: [decimal(sum(map(len, hub.files.values()))), size(of_hub), size(head.iterdir())],
        str(own): [size(own.iterdir()), size(packed(cache) - of_hub), "-"],
    }
    assert not hub.requests


def test_rm_deletes_one_models_download_and_packed_weights_but_not_its_head(forerun, cache, tmp_path):
    start("owner/twin")  # of the same commit
    of_twin = packed(cache)
    start(REPO)
    head = add_head(cache, REPO)
    ended = forerun("rm", f"hf.co/{REPO}")
    assert ended.status == 0 and f"forerun rm --head {head}" in ended.err
    assert [path.name for path in tmp_path.glob("cache/models--*")] == ["models--owner--twin"]
    assert packed(cache) == of_twin and listed(forerun)[REPO] == ["-", "-", size(head.iterdir())]
    assert forerun("rm", REPO).status == 2 and forerun("rm", "--unused").status == 0 and head.exists()


def test_rm_never_deletes_a_users_own_files(forerun, cache, tmp_path, monkeypatch):
    own = write_tiny_model(tmp_path / REPO)
    start(REPO)
    of_hub, files = packed(cache), set(own.iterdir())
    monkeypatch.chdir(tmp_path)  # where the name is a folder's
    start(REPO)
    assert forerun("rm", REPO).status == 0
    assert (set(own.iterdir()), packed(cache), list(listed(forerun))) == (files, of_hub, [REPO])


def test_ollamas_name_frees_the_packed_weights_and_leaves_its_file(forerun, cache, tiny_target, tmp_path, monkeypatch):
    monkeypatch.setenv("OLLAMA_MODELS", str(tmp_path / "ollama"))
    store(tmp_path / "ollama", TINY, model=write_gguf(tmp_path / "tiny.gguf", tiny_target).read_bytes())
    start("ollama:tiny")
    assert packed(cache) and forerun("rm", "ollama:tiny").status == 0
    assert not packed(cache) and list(tmp_path.glob("ollama/blobs/*"))


def test_a_head_goes_when_it_is_named_with_its_private_examples_unless_it_is_being_trained(forerun, cache, tmp_path):
    model = write_tiny_model(tmp_path / "own")
    older, head = add_head(cache, model), add_head(cache, write_tiny_model(model, seed=1))
    start(model)
    with claim(head):
        examples = dataset_folder(head, private=True)
        assert "is writing" in forerun("rm", "--head", head).err
    assert str(older) in forerun("rm", "--head", model).err and older.exists() and head.exists()
    assert forerun("rm", "--head", older).status == forerun("rm", "--head", model).status == 0
    assert not (older.exists() or head.exists() or examples.exists()) and packed(cache)


def test_a_label_removes_one_gguf_model_even_a_half_fetched_one(forerun, gguf_hub, cache, tmp_path):
    start(f"{REPO}:BF16")
    kept = packed(cache)
    start(f"{REPO}:Q4_K_M")
    assert forerun("pull", f"{REPO}:Q8_0").status == 0
    next(tmp_path.glob("cache/*/snapshots/*/**/*00002-of-00002.gguf")).unlink()
    assert len(listed(forerun)) == 4
    assert forerun("rm", f"{REPO}:Q4_K_M", f"{REPO}:q8_0").status == 0
    assert list(listed(forerun)) == [REPO, ":tiny.BF16.gguf"] and packed(cache) == kept
    gguf_hub.fault = unplugged
    start(f"{REPO}:BF16")
    assert forerun("rm", f"{REPO}:BF16").status == 0 and listed(forerun) == {}


def test_a_label_that_fits_several_files_deletes_none(forerun, gguf_hub):
    for label in ("Q4_K_M", "UD-Q4_K_M"):
        Checkpoint.open(f"{REPO}:{label}")
    assert "fits several files" in forerun("rm", f"{REPO}:K_M").err and len(listed(forerun)) == 3
    assert forerun("rm", f"{REPO}:tiny.Q4_K_M.gguf").status == 0
    assert list(listed(forerun)) == [REPO, ":tiny-UD-Q4_K_M.gguf"]


def test_a_label_spares_other_programs_files_and_those_that_the_user_linked_in(forerun, gguf_hub, tmp_path):
    snapshot, own = Checkpoint.open(f"{REPO}:BF16").folder, tmp_path / "whole.gguf"
    (snapshot / "tiny.F32.gguf").symlink_to(own)
    (snapshot / "model.onnx").write_text("another program's")
    assert forerun("rm", f"{REPO}:F32", f"{REPO}:BF16").status == 0
    assert own.exists() and {path.name for path in snapshot.iterdir()} == {".gitattributes", "model.onnx"}


def test_a_label_names_only_its_own_head(forerun, gguf_hub, cache):
    Checkpoint.open(f"{REPO}:BF16")
    head = add_head(cache, f"{REPO}:q4_k_m")
    assert "has no head" in forerun("rm", "--head", f"{REPO}:BF16").err and head.exists()
    assert forerun("rm", "--head", f"{REPO}:Q4_K_M").status == 0 and not head.exists()


def test_a_relative_path_does_not_name_the_head_of_another_project(forerun, cache, tmp_path, monkeypatch):
    for seed, project in enumerate(("one", "two")):
        write_tiny_model(tmp_path / project / "model", seed=seed)
    monkeypatch.chdir(tmp_path / "one")
    head = add_head(cache, "model")
    monkeypatch.chdir(tmp_path / "two")
    assert str(head) in forerun("rm", "--head", "model").err and head.exists()
    assert forerun("rm", "--head", head).status == 0 and not head.exists()


def test_of_a_head_that_was_linked_into_the_cache_only_the_link_goes(forerun, cache, tiny_target, tmp_path):
    link = add_head(cache, tiny_target)
    link.symlink_to(own := link.rename(tmp_path / "mine"))
    files = set(own.iterdir())
    assert forerun("rm", "--head", tiny_target).status == 0 and not link.exists() and set(own.iterdir()) == files


def test_a_repository_that_was_moved_and_linked_back_keeps_its_packed_weights(forerun, cache, tmp_path):
    Checkpoint.open(REPO).fetch_weights()
    link = next(tmp_path.glob("cache/models--*"))
    link.symlink_to(link.rename(tmp_path / "larger-disk"))
    start(REPO)
    assert {name: sizes[1] for name, sizes in listed(forerun).items()} == {REPO: size(packed(cache))}


def test_unused_are_the_entries_of_rewritten_and_deleted_files(forerun, cache, tmp_path):
    def adapter(scale, **config):
        tensors = {f"{QUERY}.lora_A.weight": scale * random(4, 64), f"{QUERY}.lora_B.weight": random(64, 4)}
        return write_adapter(tmp_path / "adapter", base, tensors, **config)

    base, gone = write_tiny_model(tmp_path / "base"), write_tiny_model(tmp_path / "gone")
    start(base)
    wanted = packed(cache)
    start(gone), shutil.rmtree(gone), start(adapter(1)), start(adapter(2))
    config = tmp_path / "adapter/adapter_config.json"
    config.write_text(config.read_text().replace('"lora_alpha": 8', '"lora_alpha": 2'))
    unused = packed(cache) - wanted
    start(config.parent)
    config.write_text(config.read_text())
    wanted, freed = packed(cache) - unused, size(unused)
    assert f"Nothing can use {freed}" in forerun("list").err
    assert freed in forerun("rm", "--unused").out and packed(cache) == wanted
    start(base), start(config.parent)
    assert packed(cache) == wanted and not forerun("list").err


def test_unused_are_also_damaged_entries_and_those_of_a_forerun_that_is_gone(forerun, cache, tiny_target, tmp_path):
    (other := tmp_path / "installed/text").mkdir(parents=True)
    (other / "a.py").write_text("an older release")
    made = origin.Origin.of(tiny_target, [], [], "torch")
    elsewhere = made._replace(package=str(other.parent), code=keys.code_digest("text/*.py", package=other.parent))
    origins = {
        "ours": made,
        "still-installed": elsewhere,
        "uninstalled": elsewhere._replace(package=str(tmp_path / "nowhere")),
        "upgraded": made._replace(code="older"),
        "older-torch": made._replace(libraries={"torch": "2.0"}),
    }
    (folder := cache / "packed").mkdir(parents=True)
    for name, each in origins.items():
        write_entry(folder / f"{name}.packed", Entry({"origin": each}, []))
    write_entry(folder / "released.packed", Entry({"model": "m"}, []))
    for name in ("damaged.packed", ".killed.packed.forerun.partial", "notes.txt"):
        (folder / name).write_text("?")
    assert forerun("rm", "--unused").status == 0
    assert {path.name for path in folder.iterdir()} - {"lock"} == {"ours.packed", "still-installed.packed", "notes.txt"}


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ([], "Name a model, or give --unused"),
        (["--head", "--unused"], "Name a model"),
        ([REPO, "owner/typo"], "Nothing is stored for owner/typo"),
        ([REPO, ""], "Nothing is stored for"),
        ([REPO, "--head"], "has no head"),
        ([f"{REPO}:Q4_K_M"], "no GGUF file with the label Q4_K_M"),
        ([REPO, "--download-dir", __file__], "is a file"),
    ],
)
def test_a_mistake_in_rm_deletes_nothing(forerun, arguments, cause):
    Checkpoint.open(REPO)
    ended = forerun("rm", *arguments)
    assert ended.status and cause in ended.err and list(listed(forerun)) == [REPO]


def test_download_dir_is_listed_and_emptied_on_its_own(forerun, tmp_path):
    folder = ["--download-dir", tmp_path / "elsewhere"]
    assert forerun("pull", REPO, *folder).status == 0
    assert REPO in forerun("list", *folder).out and listed(forerun) == {}
    assert forerun("rm", REPO, *folder).status == 0 and not list(tmp_path.glob("elsewhere/models--*"))
