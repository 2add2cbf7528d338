"""What the target teaches, against transformers, for each kind of layer."""

import itertools

import pytest
import torch

from forerun.checkpoints.checkpoint import Checkpoint
from forerun.config import EngineConfig
from forerun.ops.torch_threads import restoring_torch_threads
from forerun.text.tokenizer import Tokenizer
from forerun.training.scripts import Part
from forerun.training.teacher import load_teacher
from tests.families.conftest import cases as cases
from tests.tiny import EOS

LENGTH = 64
OPENING = list(range(100, 135))
SCRIPTS = [
    [Part([*OPENING, 7], 20)],
    [Part([*OPENING, 8], 6), Part([9, 10, 11], 12)],
    [Part(range(200, 200 + LENGTH))],
    [Part([5], 200)],
    [Part(range(20, 80), 30), Part([9], 5)],
]


@pytest.fixture
def teacher_of():
    def load(folder, scripts, **settings):
        config, checkpoint = EngineConfig(model=str(folder), **settings), Checkpoint.open(folder)
        numbered = enumerate(itertools.chain(scripts, itertools.repeat([Part([3])])))
        return load_teacher(config, checkpoint, Tokenizer(folder), "none", numbered, (1, 2), LENGTH)

    with restoring_torch_threads():
        yield load


def taught(teacher, count):
    """The lessons of the first scripts."""
    lessons = []
    while sum(lesson.number < count for lesson in lessons) < count:
        lessons += teacher.step()
    assert teacher.tokens == sum(len(lesson.hidden) for lesson in lessons + teacher.unfinished())
    return sorted(lessons, key=lambda lesson: lesson.number)[:count]


@pytest.mark.parametrize("family", ["gpt2", "gemma4-experts", "granitemoe", "qwen3_5"])
def test_lessons_hold_transformers_states_and_likeliest_tokens_even_after_preemption(cases, teacher_of, family):
    case, scripts = cases(family), [[Part([6], 60)], [Part([7], 60)], *SCRIPTS]
    roomy, tight = teacher_of(case.folder, scripts), teacher_of(case.folder, scripts, num_gpu_blocks_override=5)
    lessons, preempted = taught(roomy, len(scripts)), taught(tight, len(scripts))
    assert tight._scheduler.preemptions > 0
    assert [lesson.tokens for lesson in lessons] == [lesson.tokens for lesson in preempted]
    for lesson in lessons + preempted:
        rows = slice(-len(lesson.hidden), None)
        with torch.no_grad():
            expected = case.oracle(torch.tensor([lesson.tokens]), output_hidden_states=True, use_cache=False)
        logprobs = expected.logits[0, rows].log_softmax(1)
        torch.testing.assert_close(lesson.logprobs.float(), logprobs.topk(32).values, atol=0.02, rtol=0)
        chosen = logprobs.gather(1, lesson.alternatives.long())
        torch.testing.assert_close(lesson.logprobs.float(), chosen, atol=0.02, rtol=0)
        assert torch.cosine_similarity(lesson.hidden[:, 0].float(), expected.hidden_states[1][0, rows]).min() > 0.999


def test_a_script_is_followed_part_by_part_and_a_shared_opening_is_scored_once(tiny_target, teacher_of):
    answered, two_parts, read, endless, cut = taught(teacher_of(tiny_target, SCRIPTS), len(SCRIPTS))
    assert (answered.tokens[:36], answered.answer) == ([*OPENING, 7], 36)
    assert len(answered.hidden) == len(answered.tokens) == 36 + 19  # the last token is written, but not read
    assert (two_parts.tokens[42:45], two_parts.answer) == ([9, 10, 11], 45)
    assert len(two_parts.hidden) == len(two_parts.tokens) - 32
    assert (read.tokens, read.answer, len(read.hidden)) == (list(SCRIPTS[2][0].given), 0, LENGTH)
    assert len(endless.tokens) == len(cut.tokens) == cut.answer == LENGTH - 1


def test_a_part_ends_where_the_target_would_end_the_text(tiny_target, teacher_of):
    lessons = taught(teacher_of(tiny_target, [[Part([5], 40, temperature=50.0), Part([3, 4])]] * 40), 40)
    assert all(lesson.tokens[-2:] == [3, 4] and EOS not in lesson.tokens for lesson in lessons)
    assert min(len(lesson.tokens) for lesson in lessons) < max(len(lesson.tokens) for lesson in lessons) == 43


def test_prompts_fill_a_step_in_which_others_decode(tiny_target, teacher_of):
    teacher = teacher_of(tiny_target, [[Part([5], 50)], *([Part(range(first, first + 60))] for first in range(40))])
    teacher.step()
    before = teacher.tokens
    teacher.step()
    assert teacher.tokens - before == before == 256
