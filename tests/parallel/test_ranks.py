"""Real ranks on tiny models. Each size of group is started once, and loads model after model."""

import itertools
from contextlib import ExitStack

import psutil
import pytest
import torch

from forerun import LLM, SamplingParams
from forerun.checkpoints.checkpoint import Checkpoint
from forerun.config import EngineConfig
from forerun.engine import Engine
from forerun.ops import create_ops
from forerun.paging.layout import CacheSizes, StateSlots
from forerun.parallel.loader import ParallelLoader
from forerun.parallel.local import LocalRanks
from forerun.parallel.placement import Placement
from forerun.runtime.batch import Guess, Segment
from forerun.runtime.spec import read_spec
from forerun.startup import load_worker
from forerun.startup.loader import ModelLoader
from tests.families.cases import build, config_of
from tests.graphs import Replays, give_graphs
from tests.heads import train_head
from tests.observers import assert_each_got_its_rows, trees_and_readers, two_readers
from tests.oracle import load_oracle
from tests.tiny import FAMILIES, write_tiny_model

pytestmark = pytest.mark.ranks

OPS = create_ops(threads=1)
SCHEMA = {"type": "object", "properties": {"answer": {"type": "boolean"}}, "required": ["answer"]}
PROMPTS = ["the and of to the and of to the and", "it is not what you have", "go by " * 40]
PARAMS = [
    SamplingParams(temperature=0, max_tokens=20, ignore_eos=True),
    SamplingParams(temperature=0.8, seed=3, max_tokens=20, repetition_penalty=1.2, logprobs=1, ignore_eos=True),
    SamplingParams(temperature=0.8, seed=4, max_tokens=10, json_schema=SCHEMA),
]


@pytest.fixture(scope="module", params=[2, 4])
def ranks(request):
    with ExitStack() as cleanup:
        group = LocalRanks(request.param, [Placement("cpu")] * request.param, cleanup)
        group.connect(OPS, "auto")
        yield group


@pytest.fixture(scope="module")
def head(tiny_target, tmp_path_factory):
    return train_head(tiny_target, tmp_path_factory.mktemp("head"))


def both(ranks, folder, quantization=None):
    """The model on one rank, and on all."""
    config = EngineConfig(model=str(folder))
    loaders = ModelLoader(config, OPS), ParallelLoader(config, OPS, ranks)
    checkpoint = Checkpoint.open(folder)
    sizes = CacheSizes(8, read_spec(checkpoint).window, 8, states=1)
    return [loader.load(checkpoint, "float32", quantization, sizes) for loader in loaders]


def llm_on(ranks, folder, monkeypatch, **arguments):
    def start(config, checkpoint, tokenizer):
        return load_worker(config, checkpoint, tokenizer, ParallelLoader(config, OPS, ranks))

    monkeypatch.setattr("forerun.llm.Engine", lambda config, **_: Engine(config, start))
    return LLM(folder, tensor_parallel_size=len(ranks.addresses), num_gpu_blocks_override=64, **arguments)


def speculates_as_plain(llm):
    guessed = llm.generate(PROMPTS, PARAMS)
    plain = llm.generate(PROMPTS, [SamplingParams(**vars(params) | {"speculate": False}) for params in PARAMS])
    assert [output.outputs for output in guessed] == [output.outputs for output in plain]
    return sum(output.speculation for output in guessed)


def test_ranks_keep_an_int8_cache_and_speculate_as_they_decode(ranks, tiny_target, monkeypatch):
    with llm_on(ranks, tiny_target, monkeypatch, kv_cache_dtype="int8", speculative_model="[ngram]") as llm:
        assert speculates_as_plain(llm).drafted


def tree_then_text(runner):
    """The logits of a text with two rival guesses, and of a row after the second one is accepted."""
    text = [5, 300, 161, 159, 80, 79, 240, 0, 318, 9, 44, 17, 200, 201, 202]
    segment = Segment([3, 1], 0, text, state=StateSlots(0))
    first = runner.run([segment._replace(guesses=[Guess(7, 0b01), Guess(8, 0b10)])], range(17)).logits
    runner.cache.commit(segment, [1])
    return torch.cat([first, runner.run([segment._replace(start=len(text) + 1, text=[99])], [0]).logits])


@pytest.mark.parametrize(
    ("family", "config"),
    [
        *((family, {}) for family in FAMILIES),
        ("llama", {"attention_bias": True, "mlp_bias": True, "tie_word_embeddings": True, "num_key_value_heads": 1}),
        ("gpt2", {"vocab_size": 323, "n_inner": 101}),
    ],
)
def test_logits_match_one_ranks(ranks, tmp_path, family, config):
    alone, spread = both(ranks, write_tiny_model(tmp_path, family, **config))
    torch.testing.assert_close(tree_then_text(spread), tree_then_text(alone), atol=2e-4, rtol=0)


@pytest.mark.parametrize(("family", "fails"), [("qwen3_5", False), ("gemma3", False), ("llama", True)])
def test_ranks_capture_their_passes_together_or_not_at_all(tmp_path, monkeypatch, caplog, family, fails):
    """Only the follower's capture fails. Ranks that differed in what they capture would wait for each other."""
    record = "Mock(side_effect=RuntimeError('invalidated'))" if fails else "Replays()"
    imports = "from unittest.mock import Mock\nfrom tests.graphs import Replays, give_graphs"
    (tmp_path / "sitecustomize.py").write_text(f"{imports}\ngive_graphs(setattr, {record})")
    monkeypatch.syspath_prepend(tmp_path)  # which the follower inherits
    checkpoint = Checkpoint.open(build(tmp_path / "model", config_of(family)).folder)
    replays, ops = Replays(), create_ops(threads=1)
    give_graphs(monkeypatch.setattr, replays)
    sizes, logits = CacheSizes(8, read_spec(checkpoint).window, 8, states=1), []
    with ExitStack() as cleanup:
        ranks = LocalRanks(2, [Placement("cpu")] * 2, cleanup)
        ranks.connect(ops, "auto")
        for enforce_eager in (True, False):
            loader = ParallelLoader(EngineConfig(model="any", enforce_eager=enforce_eager), ops, ranks)
            loader.taps = (1,)
            logits.append(tree_then_text(loader.load(checkpoint, "float32", None, sizes)))
    assert torch.equal(*logits)
    assert (len(replays.replayed), "on another rank" in caplog.text) == (0 if fails else 2, fails)


def test_a_quantized_model_is_as_exact_on_ranks_as_on_one(ranks, tmp_path):
    """Kernels that round their inputs take the scale from a rank's own part, so the two err differently."""
    folder = write_tiny_model(tmp_path, hidden_size=128, num_hidden_layers=1)
    exact = tree_then_text(both(ranks, folder)[0])
    alone, spread = ((tree_then_text(runner) - exact).norm() for runner in both(ranks, folder, "int8"))
    assert 0 < spread < 1.2 * alone < 0.05 * exact.norm()


def test_each_rank_holds_only_its_share(ranks, tmp_path):
    folder = write_tiny_model(tmp_path, hidden_size=256, num_key_value_heads=4, vocab_size=512)
    alone, spread = both(ranks, folder)
    size = len(ranks.addresses)
    assert [held for held, _ in spread.model.sizes] == pytest.approx([alone.model.nbytes / size] * size, rel=0.1)
    assert spread.model.spec.page_bytes("float32") == alone.model.spec.page_bytes("float32") // size


@pytest.mark.skipif(OPS.name != "cpu", reason="the reference back end does not promise the same bits")
def test_a_rows_bits_do_not_depend_on_the_rows_beside_it(ranks, tiny_target):
    _, spread = both(ranks, tiny_target)
    text = list(range(100, 200))  # long enough that its announcement takes two frames
    together = spread.run([Segment(range(7), 0, text)], range(100)).logits
    for start, end in itertools.pairwise([0, 1, 2, 9, 100]):
        apart = spread.run([Segment(range(7), start, text[start:end])], range(end - start)).logits
        assert torch.equal(apart, together[start:end])


@pytest.mark.parametrize("drafter", ["auto", "lookup", "model", "split model"])
def test_speculation_changes_no_token(ranks, tiny_target, tiny_drafter, monkeypatch, drafter):
    tree = {"model": str(tiny_drafter), "shape": [2, 2, 1]}
    settings = {
        "auto": {"model": str(tiny_drafter)},
        "lookup": {"model": "[ngram]", "shape": [2, 1]},
        "model": tree,
        "split model": tree | {"draft_tensor_parallel_size": len(ranks.addresses)},
    }[drafter]
    with llm_on(ranks, tiny_target, monkeypatch, speculative_config=settings) as llm:
        stats = speculates_as_plain(llm)
    if "model" in drafter:
        assert stats.accepted > 15
    elif drafter == "lookup":
        assert stats.drafted > 0


def test_a_trained_head_changes_no_token(ranks, tiny_target, head, monkeypatch):
    settings = {"model": str(head), "shape": [3, 2], "lookup": False}
    with llm_on(ranks, tiny_target, monkeypatch, speculative_config=settings) as llm:
        assert speculates_as_plain(llm).accepted_by_drafter["head"] > 3


def test_readers_get_their_hidden_states_from_a_split_target(ranks, tiny_target, monkeypatch):
    readers = two_readers()
    with llm_on(ranks, tiny_target, monkeypatch, speculative_model=None) as plain:
        policy = trees_and_readers(plain, *readers)
    monkeypatch.setattr("forerun.startup.loading.create_policy", lambda *_: policy)
    with llm_on(ranks, tiny_target, monkeypatch, max_num_batched_tokens=16) as llm:
        assert_each_got_its_rows(llm, *readers, load_oracle(tiny_target))


def test_ranks_use_loopback_only(ranks):
    followers = [child for child in psutil.Process().children() if "Follower" in child.cmdline()]
    assert len(followers) == len(ranks.followers)
    assert {link.laddr.ip for follower in followers for link in follower.net_connections("inet")} == {"127.0.0.1"}


def test_an_asynchronous_drafter_beside_two_ranks_changes_no_token(tiny_target, tiny_drafter):
    settings = {"model": str(tiny_drafter), "shape": [2, 1]}
    with LLM(tiny_target, tensor_parallel_size=2, speculative_async=True, speculative_config=settings) as llm:
        stats = speculates_as_plain(llm)
    assert stats.accepted > 10
    assert stats.async_hits + stats.async_misses > 0
