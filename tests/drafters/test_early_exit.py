"""A head that reads the target's first layers on each node, and the pass that goes on from them."""

import json
import logging
import time

import pytest
import torch

from forerun import LLM, SamplingParams
from forerun.checkpoints.checkpoint import Checkpoint
from forerun.drafters.head.early_exit import EarlyExit
from forerun.drafters.head.folder import Head
from forerun.drafters.head.model import head_spec
from forerun.errors import InputError
from forerun.runtime.batch import Segment
from forerun.runtime.cost import PassCost
from forerun.runtime.runner import Runner
from forerun.runtime.spec import read_spec
from forerun.training import offline
from forerun.training.exits import Costs, choose_exit
from forerun.training.torch_head import Acceptance
from forerun.training.trainer import Fitted
from tests.families.conftest import cases as cases
from tests.heads import load_runner, train_head, write_random_head
from tests.tiny import write_tiny_model

pytestmark = pytest.mark.slow

TREES = {"shape": [3, 2, 1], "lookup": False}
PROMPTS = [[*range(40, 110), 5, 9, 200], [31, 77, 5, 9] * 3, [8]]


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch, caplog):
    caplog.set_level(logging.INFO, "forerun")
    monkeypatch.setenv("FORERUN_CACHE", str(tmp_path / "cache"))
    yield
    assert not [record for record in caplog.get_records("call") if "failed" in record.getMessage()]


@pytest.fixture(scope="module")
def head(tiny_target, tmp_path_factory):
    return train_head(tiny_target, tmp_path_factory.mktemp("head"), exit_layer=1)


def compare_with_plain(llm, **settings):
    """Log-probabilities show a wrong key that is too slight to change a token."""
    settings = {"temperature": 0.7, "seed": 1, "max_tokens": 40, "ignore_eos": True, "logprobs": 1} | settings
    drafted, plain = (llm.generate(PROMPTS, SamplingParams(**settings, speculate=flag)) for flag in (True, False))
    assert [output.outputs for output in drafted] == [output.outputs for output in plain]
    assert sum(output.speculation.drafted for output in drafted) > 20
    return sum(output.speculation.accepted for output in drafted)


@pytest.fixture
def pruning(monkeypatch):
    """Drops every node below the root's first guess, so that the kept nodes' keys have to move."""
    finish = EarlyExit.finish

    def pruned_first(self, drafts):
        for draft in drafts:
            paths = draft.tree.paths
            draft.tree = draft.tree.pruned([node for node, path in enumerate(paths) if path and path[0] != paths[1][0]])
        return finish(self, drafts)

    monkeypatch.setattr(EarlyExit, "finish", pruned_first)


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"max_num_batched_tokens": 16, "max_num_seqs": 3, "num_gpu_blocks_override": 9},
        {"kv_cache_dtype": "int8"},
        pytest.param({"tensor_parallel_size": 2}, marks=pytest.mark.ranks),
    ],
    ids=["alone", "beside prompts and short of pages", "int8 cache", "ranks"],
)
def test_it_changes_no_bit(tiny_target, head, settings, pruning):
    with LLM(tiny_target, speculative_model=head, speculative_config=TREES | {"exit_layer": 1}, **settings) as llm:
        assert compare_with_plain(llm) > 5


def test_it_changes_no_bit_under_the_controller(tiny_target, head, monkeypatch):
    monkeypatch.setattr(Runner, "measure", lambda self: PassCost({1: 1.0, 32: 1.5}))
    monkeypatch.setattr(PassCost, "observe", lambda *_: None)
    assert compare_with_plain(LLM(tiny_target, speculative_model=head)) > 20


@pytest.mark.parametrize("family", ["gpt2", "granitemoe", "gemma4"])
def test_it_changes_no_bit_with_experts_windows_or_shared_caches(cases, family, tmp_path, pruning):
    target = cases(family).folder
    head = write_random_head(tmp_path, target, exit_layer=1)
    compare_with_plain(LLM(target, speculative_model=head, speculative_config=TREES))


def test_the_head_gets_each_nodes_own_state_and_no_row_is_computed_twice(tiny_target, head, monkeypatch):
    given, rows = {}, []
    read, run_first = EarlyExit.read, Runner.run_first

    def recording(self, tips):
        found = read(self, tips)
        given.update({(*each.tokens, *path): state for each in found for path, state in found[each].items()})
        return found

    def counting(self, segments, layers):
        rows.extend(segment.rows for segment in segments)
        return run_first(self, segments, layers)

    llm = LLM(tiny_target, speculative_model=head, speculative_config=TREES)
    monkeypatch.setattr(EarlyExit, "read", recording)
    monkeypatch.setattr(Runner, "run_first", counting)
    (output,) = llm.generate(PROMPTS[1], SamplingParams(temperature=0, max_tokens=20, ignore_eos=True))
    assert 0 < sum(rows) - output.speculation.drafted <= output.speculation.passes  # a root for each tree
    runner = load_runner(tiny_target)
    for tokens, state in given.items():
        _, expected = runner.run([Segment(range(32), 0, tokens)], [], (1,), [len(tokens) - 1])
        torch.testing.assert_close(state, expected[0, 0], atol=1e-3, rtol=1e-3)


def test_training_keeps_an_exit_that_is_cheap_and_guesses_better(tiny_target, tmp_path, monkeypatch):
    """One layer is half of this target, so it tells much."""
    configs = []
    for layer in (0.5, 0.001):
        monkeypatch.setattr(offline, "measure_costs", lambda *_, layer=layer: Costs(0.02, layer))
        configs.append(json.loads((train_head(tiny_target, tmp_path / "head") / "config.json").read_text()))
    assert [(config["version"], config["exit_layer"]) for config in configs] == [(1, 0), (2, 1)]
    without, with_exit = (config["training"]["held_out"]["first"] for config in configs)
    assert with_exit > without + 0.05


@pytest.mark.parametrize(("layer", "tried", "chosen"), [(0.1, [], 0), (0.025, [1], 0), (0.004, [1, 2, 4], 2)])
def test_deeper_exits_are_tried_while_they_pay(tmp_path, layer, tried, chosen):
    target = read_spec(Checkpoint.open(write_tiny_model(tmp_path, num_hidden_layers=16)))
    gains, fitted = {0: 0, 1: 0.02, 2: 0.04, 4: 0.041}, []

    def scored(head):
        gain = gains[head.spec.exit_layer]
        return Fitted(head, Acceptance(0.6 + gain, 0.8 + gain, 0.5 + gain, 4096), 0.0, 0, 0, 0.0)

    def fit(start):
        fitted.append(start.spec.exit_layer)
        return scored(start)

    best = choose_exit(scored(Head(head_spec(target), {})), Costs(0.02, layer), target, fit).head
    assert (fitted, best.spec.exit_layer) == (tried, chosen)


def test_an_engine_learns_a_head_with_the_exit_that_it_is_given(tiny_target, tmp_path):
    with LLM(tiny_target, learn=True, speculative_config=TREES | {"exit_layer": 1}) as llm:
        while not (stats := llm.engine.stats().learning).swaps:
            assert stats.active
            time.sleep(0.05)
        assert compare_with_plain(llm) > 5
    (config,) = tmp_path.glob("cache/heads/*/config.json")
    assert json.loads(config.read_text())["exit_layer"] == 1


def test_an_exit_that_cannot_be_had_is_refused(tiny_target, tiny_drafter, head, cases, caplog):
    for target, settings, cause in [
        (tiny_target, {"model": str(head), "exit_layer": 0}, "was trained with 1"),
        (tiny_target, {"model": str(tiny_drafter), "exit_layer": 1}, "is for a head"),
        (tiny_target, {"model": "[ngram]", "exit_layer": 1}, "only a head"),
        (tiny_target, {"exit_layer": -1}, "at least 0"),
        (tiny_target, {"exit_layer": 2}, "at most half"),
        (cases("lfm2").folder, {"exit_layer": 1}, "recurrent layers"),
    ]:
        with pytest.raises(InputError, match=cause):
            LLM(target, speculative_config=settings)
    LLM(tiny_target, speculative_config={"exit_layer": 1})
    assert "--exit-layer 1" in caplog.text
