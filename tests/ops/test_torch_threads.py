from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from forerun import LLM, SamplingParams


def on_a_new_thread(call, *arguments):
    with ThreadPoolExecutor(1) as executor:
        return executor.submit(call, *arguments).result()


@pytest.mark.parametrize("drafts", [False, True])
def test_an_llm_leaves_the_callers_threads_and_the_default_as_they_were(tiny_target, tiny_drafter, drafts):
    def program():
        torch.get_num_threads()  # PyTorch gives a thread the default at its first call
        torch.set_num_threads(3)
        on_a_new_thread(torch.set_num_threads, 5)
        with LLM(tiny_target, speculative_model=str(tiny_drafter) if drafts else None) as llm:
            loaded = torch.get_num_threads()
            llm.generate([[5, 6]], SamplingParams(max_tokens=4))
        return loaded, torch.get_num_threads(), on_a_new_thread(torch.get_num_threads)

    usual = on_a_new_thread(torch.get_num_threads)
    try:
        assert on_a_new_thread(program) == (3, 3, 5)
    finally:
        on_a_new_thread(torch.set_num_threads, usual)
