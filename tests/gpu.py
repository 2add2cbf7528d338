"""Where the CUDA back end's tests run: under Triton's interpreter, or with FORERUN_TEST_GPU=1 on a GPU."""

import importlib.util
import os
import re

import numpy as np
import pytest
import torch

HAS_GPU = bool(os.environ.get("FORERUN_TEST_GPU"))
DEVICE = "cuda" if HAS_GPU else "cpu"
if HAS_GPU and not torch.cuda.is_available():
    raise pytest.UsageError("FORERUN_TEST_GPU is set, but PyTorch finds no GPU.")
if not HAS_GPU:
    os.environ["CUDA_VISIBLE_DEVICES"] = ""  # the other tests expect the device "auto" to be the CPU
    os.environ["TRITON_INTERPRET"] = "1"  # read when Triton is first imported

# The interpreter takes milliseconds for each program. So under it, the slowest contract tests run only the cases whose
# ids match these, unless FORERUN_TEST_ALL is set. A GPU runs them all.
_SAMPLED = {
    "test_attention_matches_the_reference": r"grouped-dtype[12]|(queries|-window)-dtype0|^window-dtype1",
    "test_prefill_chunks_and_decoding_give_the_same_bits": r"short-window-dtype0|grouped-dtype2",
    "test_a_tree_node_has_the_bits_of_plain_decoding_before_and_after_it_is_moved": r"^window-dtype1|grouped-dtype2",
    "test_a_fused_program_gives_the_bits_of_its_operations_in_turn": r"int8|bfloat16",
    "test_linear_matches_the_reference": r"5-75-37-(swiglu|.*float32)|7-3-1-none-int8|101-160-50-none-int4",
    "test_a_rows_result_does_not_depend_on_the_other_rows": r"float16",
    "test_each_node_of_a_tree_and_the_text_after_its_commit_match_transformers": (
        r"^(gpt2|olmo2|phi3|granitemoe|gemma4|gpt_oss|qwen3_5|qwen4_exp|lfm2|nemotron_h|ministral3)$"
    ),
    "test_a_short_run_under_preemption_and_on_a_cached_prefix_matches_transformers": r"^(gemma3|lfm2)$",
    "test_a_long_selection_matches_the_reference_and_a_node_has_the_bits_of_text": r"float16",
    "test_experts_match_the_reference": r"geglu|clamped",
    "test_a_rows_mixture_does_not_depend_on_who_else_chose_its_experts": r"int4|bfloat16",
    "test_recurrent_layers_match_the_reference": r"^convolution|delta",
    "test_recurrent_text_has_the_same_bits_however_it_is_cut": r"^(convolution|delta)",
    "test_a_recurrent_node_has_the_bits_of_text_before_and_after_its_commit": r"^(convolution|delta)",
    "test_a_state_that_is_saved_in_a_text_or_in_a_commit_goes_on_with_the_same_bits": r"^(convolution|delta)",
    "test_rows_that_see_their_whole_block_do_so_whatever_their_positions": r"100",
    "test_logits_match_on_the_cuda_back_end": r"eagle3",
    "test_choices_match_the_references": r"-(1|13|1000)$",
}


def _wanted(item):
    case = getattr(item, "callspec", None)
    if case is None or HAS_GPU:
        return True
    if any("bfloat16" in str(value) for value in case.params.values()):
        return False  # the interpreter has no bfloat16
    pattern = "" if os.environ.get("FORERUN_TEST_ALL") else _SAMPLED.get(item.originalname, "")
    return bool(re.search(pattern, case.id.removeprefix("cuda-")))


def pytest_collection_modifyitems(config, items):
    has_triton = importlib.util.find_spec("triton") is not None
    left_out = {item for item in items if has_triton and item.get_closest_marker("triton") and not _wanted(item)}
    for item in items:
        if item.get_closest_marker("gpu") and not HAS_GPU:
            item.add_marker(pytest.mark.skip(reason="needs a GPU: make gpu-check"))
        elif item.get_closest_marker("triton") and not has_triton:
            item.add_marker(pytest.mark.skip(reason="needs Triton: install forerun[cuda]"))
    config.hook.pytest_deselected(items=list(left_out))
    items[:] = [item for item in items if item not in left_out]


@pytest.fixture
def triton_ops(monkeypatch):
    """The CUDA back end. Any test that runs it, through an engine too, asks for this."""
    from forerun.ops.cuda.backend import CudaOps

    if not HAS_GPU:
        _hasten_interpreter(monkeypatch)
    with np.errstate(all="ignore"):  # the interpreter computes masked lanes too
        yield CudaOps("cuda:0" if HAS_GPU else "cpu")


def _hasten_interpreter(monkeypatch):
    """It patches Triton's language anew at every call of a function, and computes overflow checks that it ignores."""
    from triton.runtime import interpreter

    patch, patched = interpreter._patch_lang, set()

    def patch_once(function):
        if function.__module__ not in patched:
            patched.add(function.__module__)
            patch(function)
        return interpreter._LangPatchScope()

    monkeypatch.setattr(interpreter, "_patch_lang", patch_once)
    monkeypatch.setattr(interpreter.interpreter_builder, "create_dot", _dot)
    monkeypatch.setattr(
        interpreter.interpreter_builder, "options", interpreter.InterpreterOptions(sanitize_overflow=False)
    )


def _dot(a, b, sums, *_):
    """Adds the products of 16 inputs at a time, as tensor cores do. BLAS's order would depend on a row's place."""
    left, right = (np.ascontiguousarray(side.data, np.float32) for side in (a, b))
    total = sums.data
    for start in range(0, len(right), 16):
        total = total + np.einsum("ik,kj->ij", left[:, start : start + 16], right[start : start + 16])
    return type(sums)(total, sums.dtype.scalar)
