"""An engine on the CUDA back end, and what loading one does on a GPU."""

from dataclasses import replace
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from typer import Typer

from forerun import LLM, EngineArgs, SamplingParams
from forerun.bench.lineup import Lineup
from forerun.checkpoints.checkpoint import Checkpoint
from forerun.cli.flags import settings_as_flags
from forerun.compat.vllm import engine_config
from forerun.config import EngineConfig
from forerun.errors import InputError, ModelError
from forerun.ops import devices
from forerun.ops.cpu import CpuOps
from forerun.ops.cuda.graphs import CudaGraphs
from forerun.ops.cuda.platform import CudaPlatform
from forerun.ops.operations import Attend
from forerun.ops.platform import Memory
from forerun.ops.reference import ReferenceOps
from forerun.ops.reference.frame import ReferenceFrame
from forerun.ops.replay import Replay
from forerun.runtime.runner import Runner
from forerun.runtime.spec import read_spec
from forerun.startup import selfcheck
from forerun.startup.check_model import Attention, Gate, Mlp, branches_of, check_spec, usual_branches
from forerun.startup.selfcheck import GRAPHS, Finding, self_check
from forerun.worker.worker import most_guesses
from tests.gpu import DEVICE, HAS_GPU
from tests.graphs import QueueingPlatform, Replays, give_graphs
from tests.heads import write_random_head
from tests.ops.formats import FORMATS
from tests.tiny import write_perturbed_copy, write_tiny_model


def tokens(outputs):
    return [output.outputs[0].token_ids for output in outputs]


@pytest.mark.triton
@pytest.mark.parametrize(("dtype", "temperature"), [("float16", 0.8), ("float32", 0)])
def test_a_tiny_model_writes_the_same_tokens_with_and_without_speculation(triton_ops, tmp_path, dtype, temperature):
    shape = {"num_hidden_layers": 1, "num_key_value_heads": 1, "intermediate_size": 32, "vocab_size": 260}
    target = write_tiny_model(tmp_path / "target", **shape)
    drafter = write_perturbed_copy(target, tmp_path / "drafter", noise=0.15)
    settings = {"model": str(drafter), "shape": [2, 1], "quantization": "int8"}
    prompt = [40, 41, 42]
    params = [
        SamplingParams(temperature=temperature, top_p=0.9, seed=3, max_tokens=6, ignore_eos=True, speculate=speculate)
        for speculate in (True, False)
    ]
    with (
        mock.patch(
            "forerun.runtime.runner.Runner.measure"
        ),  # minutes under the interpreter, and a shape needs no costs
        LLM(target, backend="cuda", device=DEVICE, dtype=dtype, speculative_config=settings, max_model_len=64) as llm,
    ):
        speculative, plain = (llm.generate([prompt], each) for each in params)
        assert llm.engine.info.backend == "cuda"
    with LLM(target, backend="reference", device="cpu", dtype=dtype, speculative_model=None) as llm:
        assert tokens(speculative) == tokens(plain) == tokens(llm.generate([prompt], params[1]))
    assert 0 < speculative[0].speculation.accepted < speculative[0].speculation.drafted


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("shape", "settings"),
    [(None, {}), ([2, 2, 1], {}), ([2, 2, 1], {"enforce_eager": True}), ([2, 2, 1], {"quantization": "int4"})],
    ids=str,
)
def test_a_seed_gives_one_text_on_a_gpu_alone_or_batched(tiny_target, tiny_drafter, shape, settings):
    """Without a shape, the controller may rightly make no guess for so small a target."""
    prompts = [list(range(3, 3 + length)) for length in (1, 40, 300)]
    speculation = {"model": str(tiny_drafter), "shape": shape}
    settings |= {"speculative_config": speculation, "dtype": "bfloat16", "max_num_seqs": 4}

    def params(speculate):
        return SamplingParams(temperature=0.8, top_p=0.9, seed=1, max_tokens=150, ignore_eos=True, speculate=speculate)

    with LLM(tiny_target, device="cuda", enable_prefix_caching=False, **settings) as llm:
        assert llm.engine.info.backend == "cuda"
        batched = llm.generate(prompts, params(True))
        assert tokens(batched) == [tokens(llm.generate([prompt], params(False)))[0] for prompt in prompts]
    assert shape is None or all(output.speculation.accepted for output in batched)


@pytest.mark.gpu
@pytest.mark.skipif(HAS_GPU and torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_two_gpus_write_one_text_with_and_without_speculation(tiny_target, tiny_drafter):
    speculation = {"model": str(tiny_drafter), "shape": [2, 1]}
    with LLM(
        tiny_target, device="cuda", dtype="bfloat16", tensor_parallel_size=2, speculative_config=speculation
    ) as llm:
        first, second = (
            tokens(llm.generate("Hello", SamplingParams(seed=1, max_tokens=40, ignore_eos=True, speculate=speculate)))
            for speculate in (True, False)
        )
    assert first == second


@pytest.mark.triton
def test_the_kernels_and_graphs_pass_the_self_check(triton_ops, monkeypatch):
    if not HAS_GPU:
        give_graphs(monkeypatch.setattr, Replays(), type(triton_ops))
        triton_ops.can_capture = True
    formats = [FORMATS["Q4_K"], FORMATS["FP8"]]
    findings = list(self_check(triton_ops, True, "float16", "int8", usual_branches(16), formats))
    assert [finding.fault for finding in findings] == [None] * 12


def test_the_self_check_covers_each_kind_of_operation_in_a_model_once():
    branches = usual_branches(48)
    twice = [branch for some in branches.values() for branch in some * 2]
    found = branches_of(check_spec(twice, "float32", 16).body)
    assert found.pop("elementwise functions") == [
        Gate("identity"),
        Gate("tanh"),
        *branches.pop("elementwise functions"),
    ]
    assert found == branches


class Faulty(ReferenceOps):
    name = "cuda"
    needs_self_check = True


def faults(ops, record=None):
    if record:
        ops.can_capture = True
        ops.new_graphs = lambda rows, pages: CudaGraphs(ops.device, record, (1, 4, rows), pages)
    branches = {"matrix products": [Mlp("gelu_tanh")], "attention": [Attention(16)]}
    return {check: fault for check, fault in self_check(ops, True, "float32", "float32", branches) if fault}


class FaultyAttention(Faulty):
    def bind(self, program, parameters):
        class Frame(ReferenceFrame):
            def compute(self, operation):
                result = super().compute(operation)
                return 1.01 * result if isinstance(operation, Attend) else result

        return lambda rows, batch, state: Frame(program, parameters, batch, state)


def test_the_self_check_names_what_is_wrong():
    ops, found = Faulty(), faults(FaultyAttention())
    assert "differs from the reference by 0.01" in found["attention"]
    assert "matrix products" not in found
    with mock.patch.object(ops, "sample", side_effect=RuntimeError("ptxas failed")):
        assert faults(ops)["sampling"] == "RuntimeError: ptxas failed"


@pytest.mark.triton
def test_the_self_check_notices_a_lost_commit_and_a_stale_graph(triton_ops):
    def record_once(work):
        return lambda: None

    with mock.patch.object(triton_ops, "move"):
        found = faults(triton_ops, record_once)
    assert found.pop("a tree's bits against plain decoding") == "a row has other bits in plain decoding"
    assert "differs" in found.pop("replayed graphs, and a row's bits across buckets")
    assert not found


@pytest.mark.parametrize("fault", [None, "it differs"])
def test_a_failed_self_check_falls_back_to_the_reference_on_the_same_gpu(tiny_target, monkeypatch, caplog, fault):
    ops, config = Faulty("cuda:1"), EngineConfig(model="any", enforce_eager=True, quantization="int4")
    check = mock.Mock(return_value=[Finding("sampling", None), Finding("attention", fault)])
    monkeypatch.setattr(selfcheck, "self_check", check)
    chosen = selfcheck.checked(ops, config, read_spec(Checkpoint.open(tiny_target)))
    check.assert_called_once_with(
        ops, False, "float32", "int4", {"attention": [Attention(16)], "matrix products": [Mlp("swiglu")]}, set()
    )
    assert (chosen.name, chosen.device) == ("reference" if fault else "cuda", ops.device)
    assert ("attention (it differs)" in caplog.text, "sampling" in caplog.text) == (bool(fault), False)


def test_if_only_graphs_fail_the_check_the_kernels_run_without_them(tiny_target, monkeypatch, caplog):
    ops = Faulty("cuda:0")
    ops.can_capture = True
    monkeypatch.setattr(selfcheck, "self_check", lambda *_: [Finding("sampling", None), Finding(GRAPHS, "it differs")])
    assert selfcheck.checked(ops, EngineConfig(model="any"), read_spec(Checkpoint.open(tiny_target))) is ops
    assert not ops.can_capture and "without graphs" in caplog.text


def test_a_failed_capture_is_a_finding():
    found = faults(Faulty(), mock.Mock(side_effect=RuntimeError("the capture was invalidated")))
    assert "invalidated" in found[GRAPHS]


def test_the_self_check_notices_a_wrong_quantized_format():
    class Rounding(Faulty):
        def pack(self, parts, *rest):
            return super().pack([1.1 * part.dequantize(torch.float32) for part in parts], *rest)

    check = next(
        each
        for each in self_check(Rounding(), False, "float32", "float32", {}, [FORMATS["AWQ"]])
        if "formats" in each.check
    )
    assert "differs from the reference by 0.1" in check.fault


@pytest.mark.parametrize("named", [False, True])
def test_a_drafter_is_checked_in_its_own_format(tiny_target, tiny_drafter, pretend_gpu, monkeypatch, caplog, named):
    def check(ops, record, dtype, storage, branches, formats):
        return [Finding("attention", "it differs" if storage == "int5" and "attention" in branches else None)]

    monkeypatch.setattr(selfcheck, "self_check", check)
    monkeypatch.setattr(CpuOps, "needs_self_check", True)
    monkeypatch.setattr("forerun.drafters.model_spec.sibling_of", lambda spec: str(tiny_drafter))
    sizes = {"max_num_seqs": 1, "max_num_batched_tokens": 16}
    if named:
        with pytest.raises(ModelError, match="In int5, the drafter failed the self-check"):
            LLM(tiny_target, speculative_model=tiny_drafter, **sizes)
    else:
        with LLM(tiny_target, **sizes) as llm:
            assert "model" not in llm.engine.info.drafters and "attention (it differs)" in caplog.text


@pytest.fixture
def pretend_gpu(monkeypatch):
    """The C++ core takes the GPU's path through loading. A pass peaks at a megabyte for each row."""
    replays = Replays()

    def memory_taken_by(platform, work):
        with mock.patch.object(Replay, "run", autospec=True, side_effect=Replay.run) as run:
            work()
        return run.call_args_list[0].args[2].rows << 20

    give_graphs(monkeypatch.setattr, replays)
    monkeypatch.setattr(CpuOps, "platform", QueueingPlatform())
    monkeypatch.setattr(QueueingPlatform, "peak_memory", lambda platform: 0)
    monkeypatch.setattr(QueueingPlatform, "memory_taken_by", memory_taken_by)
    return replays


@pytest.mark.parametrize("enforce_eager", [False, True])
def test_an_engine_with_padded_passes_writes_the_text_of_one_without(tiny_target, tiny_drafter, request, enforce_eager):
    prompts = [list(range(3, 3 + length)) for length in (1, 14, 40)]
    params = SamplingParams(seed=1, max_tokens=40, ignore_eos=True)
    with LLM(tiny_target, speculative_model=None) as llm:
        expected = tokens(llm.generate(prompts, params))
    replays = request.getfixturevalue("pretend_gpu")
    settings = {"max_num_seqs": 3, "max_num_batched_tokens": 32, "num_gpu_blocks_override": 12}
    speculation = {"model": str(tiny_drafter), "shape": [2, 2]}
    with LLM(tiny_target, speculative_config=speculation, enforce_eager=enforce_eager, **settings) as llm:
        replays.replayed.clear()
        assert tokens(llm.generate(prompts, params)) == expected
    assert bool(replays.replayed) != enforce_eager


def test_a_head_gets_its_hidden_states_from_graphs(tiny_target, tmp_path, pretend_gpu):
    settings = {"model": str(write_random_head(tmp_path, tiny_target)), "shape": [2, 1]}
    with (
        LLM(tiny_target, speculative_config=settings, max_num_seqs=1, max_num_batched_tokens=16) as llm,
        mock.patch.object(Runner, "run", autospec=True, side_effect=Runner.run) as run,
    ):
        warmed_up = pretend_gpu.graphs
        pretend_gpu.replayed.clear()
        (output,) = llm.generate([[3, 4, 5]], SamplingParams(max_tokens=8, ignore_eos=True))
    assert output.speculation.drafted_by_drafter["head"]
    assert sum(graph < warmed_up for graph in pretend_gpu.replayed) >= run.call_count > 0


def test_a_heads_own_program_and_the_layers_on_both_sides_of_its_exit_get_graphs(tiny_target, tmp_path, pretend_gpu):
    settings = {"model": str(write_random_head(tmp_path, tiny_target, exit_layer=1)), "shape": [2, 1]}
    params, replayed, run = SamplingParams(seed=1, max_tokens=12, ignore_eos=True), set(), CudaGraphs.run

    def noting_replays(graphs, owner, work, *rest):
        before = len(pretend_gpu.replayed)
        results = run(graphs, owner, work, *rest)
        if len(pretend_gpu.replayed) > before:
            replayed.add((owner, work.key))
        return results

    with LLM(tiny_target, speculative_config=settings, max_num_seqs=1, max_num_batched_tokens=16) as llm:
        plain = llm.generate([[3, 4, 5]], replace(params, speculate=False))
        with mock.patch.object(CudaGraphs, "run", noting_replays):
            assert tokens(llm.generate([[3, 4, 5]], params)) == tokens(plain)
    assert len({owner for owner, _ in replayed}) > 1
    assert {(range(1), True), (range(1, 2), False)} <= {key for _, key in replayed}


def test_a_benchmarks_later_drafter_runs_the_shared_target_on_graphs_too(tiny_target, tmp_path, pretend_gpu):
    head = {"model": str(write_random_head(tmp_path, tiny_target)), "shape": [2, 1]}
    with Lineup() as lineup, mock.patch.object(Replay, "_launch", autospec=True, side_effect=Replay._launch) as launch:
        for name, drafter in {"lookup": {"model": "[ngram]", "shape": [1]}, "head": head}.items():
            sizes = {"max_num_seqs": 1, "max_num_batched_tokens": 16}
            lineup.add(name, EngineConfig(model=str(tiny_target), speculative_config=drafter, **sizes))
        launch.reset_mock()
        pretend_gpu.replayed.clear()
        lineup.modes["head"].llm.generate([[3, 4, 5]], SamplingParams(max_tokens=12, ignore_eos=True))
    tapped = [call.args[2] for call in launch.call_args_list if call.args[1]]
    assert pretend_gpu.replayed and tapped and all(rows is None for rows in tapped)  # an eager pass names its rows


def test_the_cache_gets_what_the_weights_the_trees_and_the_graphs_leave(tiny_target, pretend_gpu, monkeypatch):
    def pages(megabytes, **settings):
        monkeypatch.setattr(QueueingPlatform, "memory", lambda self: Memory(2 * megabytes << 20, 1 << 40))
        with LLM(tiny_target, gpu_memory_utilization=0.5, max_num_batched_tokens=16, max_num_seqs=8, **settings) as llm:
            return llm.engine.info.pages

    # Beside 256 MB of slack, 1 MB is left for the weights and the cache, which is too little for eight full contexts.
    plain = pages(256 + 16 + 1, speculative_model=None, enforce_eager=True)
    assert 0 < plain < 8 * 32
    assert pages(256 + 16 + 8 * 62 + 1, speculative_model="[ngram]", enforce_eager=True) == plain
    assert plain - 10 <= pages(256 + 16 + 16 + 1, speculative_model=None) < plain
    with pytest.raises(ModelError, match="does not fit"):
        pages(256 + 16 + 1, speculative_model="[ngram]", enforce_eager=True)


@pytest.mark.parametrize(
    ("card", "gibibytes", "given", "expected"),
    [
        ("NVIDIA H100 80GB HBM3", 79, {}, (1024, 8192)),
        ("NVIDIA A100-SXM4-80GB", 79, {}, (256, 2048)),
        ("NVIDIA L4", 22, {"max_num_seqs": None}, (256, 2048)),
        ("NVIDIA L4", 22, {"max_num_seqs": 64}, (64, 2048)),
        ("NVIDIA L4", 22, {"max_num_batched_tokens": 256}, (256, 256)),
        ("NVIDIA L4", 22, {"device": "cpu"}, (64, 256)),
    ],
)
def test_a_card_gets_vllms_sizes_unless_others_were_given(monkeypatch, card, gibibytes, given, expected):
    monkeypatch.setattr(devices, "why_no_gpu", lambda: None)
    monkeypatch.setattr(devices, "find_device", lambda name: torch.device("cuda:0"))
    monkeypatch.setattr(
        torch.cuda, "get_device_properties", lambda _: SimpleNamespace(name=card, total_memory=gibibytes << 30)
    )
    configs, app = (
        [EngineConfig(model="any", **given), engine_config(**vars(EngineArgs("any", **given)))],
        Typer(),
    )

    @app.command()
    @settings_as_flags()
    def command(config: EngineConfig):
        configs.append(config)

    app(["any", *(f"--{k.replace('_', '-')}={v}" for k, v in given.items() if v)], standalone_mode=False)
    sized = [devices.with_device_defaults(replace(config, seed=1)) for config in configs]
    assert [(config.max_num_seqs, config.max_num_batched_tokens) for config in sized] == [expected] * 3
    assert {(config.max_num_seqs, config.max_num_batched_tokens) for config in configs} == {(64, 256)}


@pytest.mark.parametrize(("is_integrated", "available"), [(False, 10 << 30), (True, 90 << 30)])
def test_on_unified_memory_the_page_cache_counts_as_available(monkeypatch, is_integrated, available):
    """The driver calls 10 GiB free, while 80 more hold files that were read."""
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda _: (10 << 30, 120 << 30))
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: SimpleNamespace(is_integrated=is_integrated))
    monkeypatch.setattr("forerun.ops.cuda.platform.memory_limit", lambda: (120 << 30, 90 << 30))
    assert CudaPlatform(torch.device("cuda:0")).memory() == (120 << 30, available, 1, is_integrated)


def test_a_device_of_an_unknown_kind_is_not_taken_for_a_cpu():
    with pytest.raises(InputError, match="does not support the device meta"):
        ReferenceOps("meta").platform.memory()


def test_memory_is_measured_with_logits_for_the_rows_that_can_be_sampled(tiny_target, pretend_gpu):
    settings = {"max_num_seqs": 2, "max_num_batched_tokens": 500, "enforce_eager": True}
    with mock.patch.object(Runner, "run", autospec=True, side_effect=Runner.run) as run:
        LLM(tiny_target, speculative_config={"model": "[ngram]", "shape": [1]}, **settings).close()
    _, (segment,), outputs = run.call_args_list[0].args
    assert (segment.rows, len(outputs)) == (500 + 2 * 62, 256 + 2 + 2 * 62)


def test_a_steps_guesses_are_bounded_and_every_sequence_has_one():
    assert [most_guesses(sequences) for sequences in (1, 16, 64, 5000)] == [62, 992, 1024, 5000]
