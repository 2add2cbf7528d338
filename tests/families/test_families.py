"""Every family against transformers: pass by pass, and through the whole engine."""

from contextlib import ExitStack
from dataclasses import replace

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
from forerun.runtime.cost import PassCost
from forerun.runtime.runner import Runner
from forerun.runtime.spec import read_spec
from forerun.startup import load_worker
from forerun.startup.loader import ModelLoader
from tests.families.cases import CONFIGS
from tests.oracle import TEXT, assert_close, run_pass
from tests.tiny import write_perturbed_copy

BACK_ENDS = ["reference", "cpu", pytest.param("two ranks", marks=pytest.mark.ranks)]
CUDA = pytest.param("cuda", marks=pytest.mark.triton)
PATHS = [(10,), (11,), (10, 12), (11, 13), (10, 14), (11, 13, 15)]
PROMPTS = [TEXT[:30], TEXT[39:70]]
SEEDED = SamplingParams(temperature=0.9, seed=1, max_tokens=22, ignore_eos=True, logprobs=0)

pytestmark = pytest.mark.parametrize("name", CONFIGS)


@pytest.fixture(scope="module")
def pair():
    with ExitStack() as cleanup:
        ops = create_ops("cpu", threads=1)
        ranks = LocalRanks(2, [Placement("cpu")] * 2, cleanup)
        ranks.connect(ops, "auto")
        yield ops, ranks


@pytest.fixture
def new_loader(request, backend):
    """Gives the back end's loader for an engine's config."""
    if backend == "two ranks":
        ops, ranks = request.getfixturevalue("pair")
        return lambda config: ParallelLoader(config, ops, ranks)
    ops = request.getfixturevalue("triton_ops") if backend == "cuda" else create_ops(backend, threads=1)
    return lambda config: ModelLoader(config, ops)


@pytest.fixture
def runner(case, new_loader):
    checkpoint = Checkpoint.open(case.folder)
    window = read_spec(checkpoint).window
    loader = new_loader(EngineConfig(model=str(case.folder), enforce_eager=True))
    return loader.load(checkpoint, "float32", None, CacheSizes(16, window, 16 if window else 0, 2, 2))


@pytest.fixture
def new_llm(case, backend, new_loader, monkeypatch):
    """Gives an engine whose pages hold the two prompts of a test, but not their answers too."""
    if backend != "cpu":  # a fixed shape has no use for timings
        monkeypatch.setattr(Runner, "measure", lambda runner: PassCost({1: 1.0, 32: 1.0}))

    def start(config, checkpoint, tokenizer):
        return load_worker(config, checkpoint, tokenizer, new_loader(config))

    monkeypatch.setattr("forerun.llm.Engine", lambda config, **_: Engine(config, start))
    settings = {"tensor_parallel_size": 2 if backend == "two ranks" else 1, "enforce_eager": True}
    return lambda pages, **drafting: LLM(
        case.folder, num_gpu_blocks_override=pages, speculative_config=drafting, **settings
    )


def generate_crowded(llm, prompts, params):
    """The first text begins in the prefix cache, and the second is preempted."""
    llm.generate(prompts[:1], SamplingParams(max_tokens=1))
    preemptions = llm.engine.stats().preemptions
    outputs = llm.generate(prompts, params)
    assert outputs[0].num_cached_tokens and llm.engine.stats().preemptions > preemptions
    return outputs


def assert_scored_as_by_transformers(case, output):
    prompt, (answer,) = output.prompt_token_ids, output.outputs
    expected = case.logits((*prompt, *answer.token_ids))[len(prompt) - 1 : -1].log_softmax(1)
    ours = [scores[token].logprob for scores, token in zip(answer.logprobs, answer.token_ids, strict=True)]
    assert_close(torch.tensor(ours), expected[range(len(ours)), answer.token_ids])


@pytest.mark.parametrize("backend", BACK_ENDS)
def test_two_texts_fed_in_chunks_over_scattered_pages_match_transformers(case, runner):
    first, second, other = [], [], TEXT[::-1]
    for start, end in [(0, 21), (21, 22), (22, 64), (64, 70)]:
        segments = Segment([9, 2, 14, 0, 5], start, TEXT[start:end]), Segment([1, 8, 3, 15, 7], start, other[start:end])
        logits = run_pass(runner, *segments)
        first.append(logits[: end - start])
        second.append(logits[end - start :])
    assert_close(torch.cat(first), case.logits(tuple(TEXT)))
    assert_close(torch.cat(second), case.logits(tuple(other)))


@pytest.mark.parametrize("backend", [*BACK_ENDS, CUDA])
def test_each_node_of_a_tree_and_the_text_after_its_commit_match_transformers(case, runner):
    table, text = [4, 1], TEXT[:13]  # the tree crosses the border of a page
    guesses = [Guess(path[-1], sum(1 << PATHS.index(path[: n + 1]) for n in range(len(path)))) for path in PATHS]
    segment = Segment(table, 0, text, guesses, state=StateSlots(0))
    expected = [case.logits(tuple(text)), *(case.logits((*text, *path))[-1:] for path in PATHS)]
    assert_close(run_pass(runner, segment), torch.cat(expected))
    runner.cache.commit(segment, [1, 3, 5])
    assert_close(run_pass(runner, Segment(table, 16, [20]))[0], case.logits((*text, 11, 13, 15, 20))[-1])


@pytest.mark.parametrize(
    ("backend", "drafter"),
    [
        ("reference", "model"),
        ("cpu", "model"),
        ("cpu", "lookup"),
        pytest.param("two ranks", "model", marks=pytest.mark.ranks),
    ],
)
def test_speculation_preemption_and_a_cached_prefix_change_no_text(case, new_llm, drafter, tmp_path):
    model = "[ngram]" if drafter == "lookup" else str(write_perturbed_copy(case.folder, tmp_path, noise=0.02))
    params = [SEEDED, replace(SEEDED, logit_bias={5: 100, 6: 100})]  # lookup can foresee a text of two tokens
    with new_llm(6, model=model, shape=[2, 1, 1]) as llm:
        guessed = generate_crowded(llm, PROMPTS, params)
        plain = generate_crowded(llm, PROMPTS, [replace(each, speculate=False) for each in params])
    assert [output.outputs[0].token_ids for output in guessed] == [output.outputs[0].token_ids for output in plain]
    stats = sum(output.speculation for output in guessed)
    assert 3 < stats.accepted_by_drafter[drafter] < stats.drafted
    for output in (*plain, *guessed):
        assert_scored_as_by_transformers(case, output)


@pytest.mark.parametrize("backend", [CUDA])
def test_a_short_run_under_preemption_and_on_a_cached_prefix_matches_transformers(case, new_llm):
    """The interpreter takes long for a pass, so the answers repeat one token, which lookup guesses far ahead."""
    params = replace(SEEDED, max_tokens=20, logit_bias={5: 100})
    with new_llm(5, model="[ngram]", shape=[1] * 10) as llm:
        outputs = generate_crowded(llm, [[*TEXT[:18], *[5] * 13], [5] * 15], params)
    for output in outputs:
        assert output.speculation.accepted
        assert_scored_as_by_transformers(case, output)
