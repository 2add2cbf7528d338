"""Which hidden states an observer gets."""

import pytest
import torch

from forerun import LLM
from tests.families.conftest import cases as cases
from tests.observers import PARAMS, PROMPTS, Reader, assert_each_got_its_rows, trees_and_readers, two_readers
from tests.scripted import llm_with


def llm_read_by(folder, *readers, **arguments):
    with LLM(folder, speculative_model=None) as plain:
        return llm_with(trees_and_readers(plain, *readers), folder, max_num_batched_tokens=16, **arguments)


@pytest.mark.parametrize("family", ["llama", "gemma3", "granitemoe", "qwen3_5"])
def test_each_reader_gets_the_chunks_of_a_prompt_and_then_the_accepted_paths(cases, family):
    (folder, oracle), readers = cases(family), two_readers()
    with llm_read_by(folder, *readers) as llm:
        assert_each_got_its_rows(llm, *readers, oracle)


def test_what_the_prefix_cache_gave_is_left_out(cases):
    (folder, oracle), reader = cases("llama"), Reader((1,), lambda _: 0)
    with llm_read_by(folder, reader) as llm:
        llm.generate(PROMPTS[:1], PARAMS[0])
        llm.generate(PROMPTS[:1], PARAMS[0])
    assert [reader.positions(sequence) for sequence in reader.given] == [list(range(63)), list(range(48, 63))]
    reader.assert_values(oracle)


def test_a_reader_that_wants_the_latest_row_gets_nothing_of_a_prompts_earlier_chunks(cases):
    reader = Reader((2,), lambda sequence: len(sequence.tokens) - 1)
    with llm_read_by(cases("llama").folder, reader) as llm:
        llm.generate(PROMPTS[:1], PARAMS[0])
    assert [reader.positions(sequence) for sequence in reader.given] == [list(range(49, 63))]


def test_a_reader_that_asks_gets_every_rejected_guess(cases):
    (folder, oracle), reader = cases("llama"), Reader((1,), lambda _: 0)
    reader.wants_rejected = True
    with llm_read_by(folder, reader, Reader((0, 2), lambda _: 0)) as llm:
        stats = sum(output.speculation for output in llm.generate(PROMPTS, PARAMS))
    assert len(reader.rejected) == stats.drafted - stats.accepted > 20
    for text, row in reader.rejected[::20]:
        expected = oracle(torch.tensor([text]), output_hidden_states=True).hidden_states[1][0, -1]
        torch.testing.assert_close(row[0], expected, atol=5e-4, rtol=1e-4)
