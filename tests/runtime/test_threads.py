"""One row at the shapes of real models and a long context, on more threads than the machine may have."""

import json

import pytest
import torch

from forerun.checkpoints.checkpoint import Checkpoint
from forerun.ops.cpu import CpuOps
from forerun.paging.layout import CacheSizes, StateSlots, pages_for
from forerun.runtime.batch import Guess, Segment
from forerun.runtime.cache import KVCache
from forerun.runtime.loader import _Packer, load_parameters
from forerun.runtime.model import Model
from forerun.runtime.runner import Runner
from forerun.runtime.spec import Storages, read_spec
from tests.core_jobs import record_jobs

CONTEXT = 4000
# Each has one layer of each of its kinds, and a small vocabulary, which only makes its items fewer.
LLAMA_3_8B = {
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "num_hidden_layers": 1,
}
QWEN_35B_A3B = {
    "architectures": ["Qwen3_5MoeForCausalLM"],
    "model_type": "qwen3_5_moe_text",
    "hidden_size": 2048,
    "head_dim": 256,
    "num_attention_heads": 16,
    "num_key_value_heads": 2,
    "num_hidden_layers": 2,
    "layer_types": ["linear_attention", "full_attention"],
    "num_experts": 256,
}
COMMON = {"vocab_size": 1024, "max_position_embeddings": 8192, "dtype": "bfloat16"}


@pytest.fixture(scope="module", params=[LLAMA_3_8B, QWEN_35B_A3B], ids=["llama", "qwen"])
def runner_on(request, tmp_path_factory):
    """Makes runners that share their weights and have the same random text in their caches."""
    folder = tmp_path_factory.mktemp("shape")
    (folder / "config.json").write_text(json.dumps(request.param | COMMON))
    checkpoint = Checkpoint.open_dummy(str(folder))
    spec, packer = read_spec(checkpoint), CpuOps()
    with pytest.MonkeyPatch.context() as patch:  # drawing 1,024 experts would take a minute, so eight stand for them
        pack, packed = _Packer._pack, {}

        def pack_eight(self, matrix, expert):
            if (matrix, expert % 8) not in packed:
                packed[matrix, expert % 8] = pack(self, matrix, expert)
            return packed[matrix, expert % 8]

        patch.setattr(_Packer, "_pack", pack_eight)
        parameters = load_parameters(checkpoint, spec, packer, Storages.of("bfloat16", "int4"))

    def make(threads):
        ops, generator = CpuOps(threads=threads), torch.Generator().manual_seed(0)
        cache = KVCache(ops, spec, CacheSizes(pages_for(CONTEXT + 8), None, 0, 1), "bfloat16")
        stored = [tensor for pages in cache.state.pages.values() for tensor in (pages.keys, pages.values)]
        for tensor in stored + [states.committed for states in cache.state.recurrent.values()]:
            tensor.normal_(generator=generator)
        return Runner(Model(spec, ops, parameters), cache)

    return make


def logits(runner, guesses=()):
    segment = Segment(range(pages_for(CONTEXT + 8)), CONTEXT, [7], guesses, state=StateSlots(0))
    return runner.run([segment], range(segment.rows)).logits


def test_every_job_that_reads_much_has_an_item_for_each_of_16_threads(runner_on):
    runner = runner_on(16)
    jobs, _ = record_jobs(runner.model.ops, lambda: logits(runner))
    cached = sum(pages.keys.nbytes + pages.values.nbytes for pages in runner.cache.state.pages.values())
    assert sum(job.bytes for job in jobs) > 0.99 * (runner.model.pass_bytes + cached)
    assert [job for job in jobs if job.items < 16 and job.bytes >= 64_000] == []


@pytest.mark.parametrize("guesses", [[], [Guess(8, 1), Guess(9, 2), Guess(10, 6)]], ids=["one row", "a tree"])
def test_the_logits_have_the_same_bits_on_any_number_of_threads(runner_on, guesses):
    alone = logits(runner_on(1), guesses)
    assert alone.isfinite().all() and alone.std() > 0.1
    for threads in (2, 5, 16):
        assert torch.equal(logits(runner_on(threads), guesses), alone)
