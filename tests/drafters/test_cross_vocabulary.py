"""A draft model with another tokenizer. Here it knows the text, so any token that it misses is lost in translation."""

import json
import math
import sys

import pytest
import torch
from tokenizers import Tokenizer as Backend
from tokenizers import decoders, models, normalizers, pre_tokenizers

from forerun import LLM, SamplingParams
from forerun.drafters.cross_vocabulary import CrossVocabularyDrafter
from forerun.drafters.turn_markers import TurnMarkers
from forerun.drafters.vocabulary import Vocabulary
from forerun.runtime.cost import PassCost
from forerun.speculation.candidates import Candidate, Candidates
from forerun.speculation.controller import Controller
from forerun.speculation.draft import Draft
from forerun.speculation.drafter import Drafter
from forerun.speculation.fixed import FixedShape
from forerun.speculation.verify import accepted_path
from forerun.text.tokenizer import Tokenizer
from tests.engines import worker_of
from tests.scripted import sequence_of
from tests.tiny import SPECIALS, VOCAB_SIZE, write_tiny_model, write_tiny_tokenizer

PROMPT = "Here it is"
TEXT = PROMPT + " at last.\n\nThe harbour has 1234 boats.\n\nif boats:\n    return harbour\n    return 123 times"
# Both are named after what they have that the other lacks.
WHOLE = [".\n", ".\n\n", ":\n", "12", "123", "  ", "   ", " r", " re", " h", " ha", " har", " harb"]
INDENTING = ["\n\n", "\n ", "\n  ", "\n   ", " r", " b", " bo", " boa", " boat", " boats"]


def write_tokenizer(folder, pieces, byte_fallback=False):
    """Each piece is an earlier one, or a letter, and one more letter. Spaces go with the word that follows them."""
    write_tiny_model(folder)
    if byte_fallback:  # as SentencePiece does it, with a space before the text
        alphabet = [*sorted(set(TEXT.replace(" ", "▁"))), *(f"<0x{byte:02X}>" for byte in range(256))]
        pieces = [piece.replace(" ", "▁") for piece in pieces]
    else:
        alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
        pieces = [piece.replace(" ", "Ġ").replace("\n", "Ċ") for piece in pieces]
    pieces.sort(key=lambda piece: not piece[-1].isalpha())
    tokens = {token: index for index, token in enumerate([*SPECIALS, *alphabet, *pieces])}
    backend = Backend(models.BPE(tokens, [(each[:-1], each[-1]) for each in pieces], byte_fallback=byte_fallback))
    if byte_fallback:
        backend.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
        backend.decoder = decoders.Sequence([decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()])
    else:
        backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=pieces[-1].startswith("Ċ"))
        backend.decoder = decoders.ByteLevel()
    backend.add_special_tokens(SPECIALS)
    backend.save(str(folder / "tokenizer.json"))
    return folder


@pytest.fixture
def foreseeing(tmp_path, monkeypatch):
    """Gives a drafter whose logits favour the next token of TEXT, and the target's tokens of that text."""

    def make(target_pieces, draft_pieces, **options):
        (tmp_path / "target").mkdir(), (tmp_path / "draft").mkdir()
        target = write_tokenizer(tmp_path / "target", list(target_pieces), **options)
        draft = write_tokenizer(tmp_path / "draft", list(draft_pieces))
        with LLM(target, speculative_config={"model": str(draft), "shape": [1]}) as llm:
            drafter = worker_of(llm).policy.drafters[0]
        tokens = Tokenizer(target).encode(TEXT)
        known = Tokenizer(draft).encode(b"".join(map(Tokenizer(target).token_bytes, tokens)).decode())

        def logits(self, segments, outputs, tips):
            texts = [[*self._states[s].context.text, *path] for s, paths in tips.items() for path in paths]
            rows = torch.full((len(texts), self._vocab_size), -20.0)
            for row, text in zip(rows, texts, strict=True):
                row[known[len(text)] if text == known[: len(text)] and text != known else 0] = 0
            return rows

        monkeypatch.setattr(CrossVocabularyDrafter, "_logits", logits)
        return drafter, tokens, len(Tokenizer(target).encode(PROMPT))

    return make


def passes(policy, tokens, start):
    """The tokens that each pass writes."""
    sequence, written = sequence_of(tokens[:start], room=len(tokens) - start, temperature=0), []
    while sequence.room > 1:
        draft, at = Draft(sequence, 62, sequence.room - 1), len(sequence.tokens)
        policy.draft([draft], [(1, at)], prefilling=False)
        paths = draft.tree.paths
        written.append(
            [each for _, each in accepted_path(draft.tree, lambda n, p=paths, at=at: tokens[at + len(p[n])])]
        )
        for token in written[-1]:
            sequence.append(token)
        policy.commit(sequence, written[-1])
    policy.release(sequence)
    return written


@pytest.mark.parametrize(
    ("target", "draft", "after", "expected"),
    [
        (WHOLE, INDENTING, "at last", [".\n\n", "T"]),  # three draft tokens are one of the target's
        (WHOLE, INDENTING, "has ", ["123", "4"]),
        (WHOLE, INDENTING, "The", [" harb", "o"]),
        (WHOLE, INDENTING, "1234", [" ", "b", "o"]),  # one is several
        (WHOLE, INDENTING, "1234 bo", ["a", "t", "s"]),  # the text ends inside a draft token
        (WHOLE, INDENTING, "boats:\n", ["  ", "  ", "r"]),
        (WHOLE, INDENTING, "last.\n\n", ["T", "h"]),  # what follows decides how the draft model cuts the text's end
        (INDENTING, WHOLE, "last.\n\n", ["T", "h"]),
        (INDENTING, WHOLE, "1234", [" boats", ".", "\n\n"]),
    ],
)
def test_a_chain_guesses_whole_tokens_of_the_target(foreseeing, target, draft, after, expected):
    drafter, tokens, _ = foreseeing(target, draft)
    decode = drafter._pair.target.decode
    end = next(end for end in range(len(tokens)) if decode(tokens[:end]).endswith(after.encode()))
    guessed = Draft(sequence_of(tokens[:end], temperature=0), 62, 62)
    FixedShape(drafter, [1] * 4).draft([guessed], [(1, end)], prefilling=False)
    assert [decode([token]).decode() for token in guessed.tree.paths[-1][: len(expected)]] == expected


def test_a_fixed_shape_ends_though_a_revised_node_lies_where_a_full_tree_is_not_asked():
    class Reviser(Drafter):
        name, calls = "reviser", 0

        def grow(self, tips):
            self.calls += 1
            assert self.calls < 10
            return Candidates.from_rows(
                [Candidate(5, 0.5), Candidate(6, 0.3)] for paths in tips.values() for _ in paths
            )

        def revised(self, sequence):
            return {(5,)}

    draft = Draft(sequence_of([1, 2]), max_nodes=2, max_depth=62)
    FixedShape(Reviser(), [2, 1, 1]).draft([draft], [(1, 2)], prefilling=False)
    assert draft.tree.paths == [(), (5,), (6,)]


@pytest.mark.parametrize(
    "text", ["日本語".encode() * 20, b"x" * 200, b"a" + b"\x97" * 200], ids=["kanji", "letters", "invalid"]
)
def test_little_of_a_text_without_spaces_is_held_back(tiny_target, text):
    """What is held back takes rows of the tree, whenever the draft model is asked."""
    vocabulary = Vocabulary(Tokenizer(tiny_target), VOCAB_SIZE)
    tokens, word = vocabulary.settle(text)
    assert len(word) < 20
    assert (vocabulary.decode(tokens) + word).decode(errors="ignore") == text.decode(errors="ignore")


def test_a_draft_model_that_starts_over_does_not_translate_the_prompt_again(foreseeing, monkeypatch):
    drafter, tokens, _ = foreseeing(WHOLE, INDENTING)
    sequence, lengths, settle = sequence_of(tokens * 4, temperature=0), [], drafter._pair.draft.settle
    drafter.backlog(sequence, 0)
    monkeypatch.setattr(drafter._pair.draft, "settle", lambda text: lengths.append(len(text)) or settle(text))
    for token in tokens * 3:
        sequence.append(token)
        assert drafter.backlog(sequence, 0) <= 2 * 96
    assert max(lengths) < 40
    read = drafter._pair.draft.decode(drafter._states[sequence].context.text) + drafter._lattices[sequence].word
    assert read.endswith(TEXT.encode()) and len(read) < 3 * len(TEXT)


def test_the_controller_takes_the_revised_guesses(foreseeing):
    drafter, tokens, start = foreseeing(WHOLE, INDENTING)
    written = passes(Controller([drafter], lambda: PassCost({1: 100.0, 64: 100.0})), tokens, start)
    assert len(written) <= 2 < (len(tokens) - start) / 20


def test_a_target_with_byte_fallback_and_a_leading_space_is_foreseen_too(foreseeing):
    drafter, tokens, start = foreseeing(["12", "123", " h", " ha"], INDENTING, byte_fallback=True)
    assert min(map(len, passes(FixedShape(drafter, [1] * 4), tokens, start)[:-1])) >= 4


def test_a_text_that_ends_inside_a_character_gets_no_guess_until_the_character_is_whole(foreseeing, monkeypatch):
    drafter, tokens, start = foreseeing(WHOLE, INDENTING)
    monkeypatch.undo()
    *first, last = drafter._pair.target.encode("日".encode())
    sequence = sequence_of([*tokens[:start], *first], temperature=0)
    drafter.backlog(sequence, sys.maxsize)
    assert drafter.grow({sequence: [()]}).rows() == [[]]
    sequence.append(last)
    drafter.backlog(sequence, sys.maxsize)
    assert drafter.grow({sequence: [()]}).rows()[0]


def test_the_targets_noise_decides_between_tokens_that_the_draft_model_finds_equal(tmp_path, monkeypatch):
    """Both models are made to find the same three letters equally likely, under different ids."""
    (tmp_path / "target").mkdir(), (tmp_path / "draft").mkdir()
    target = write_tokenizer(tmp_path / "target", ["12"], byte_fallback=True)
    draft = write_tokenizer(tmp_path / "draft", list(INDENTING))
    letters = [[Tokenizer(each).backend.token_to_id(letter) for letter in "abe"] for each in (target, draft)]

    def logits(self, segments, outputs, tips):
        return torch.full((len(outputs), self._vocab_size), -math.inf).index_fill(1, torch.tensor(letters[1]), 0)

    monkeypatch.setattr(CrossVocabularyDrafter, "_logits", logits)
    monkeypatch.setattr("forerun.runtime.model.Model.logits", lambda self, x: torch.zeros(len(x), self.spec.vocab_size))
    params = SamplingParams(max_tokens=31, seed=1, logit_bias=dict.fromkeys(letters[0], 100))
    with LLM(target, speculative_config={"model": str(draft), "shape": [1, 1]}) as llm:
        (output,) = llm.generate("a", params)
    assert len(set(output.outputs[0].token_ids)) == 3
    assert output.speculation.acceptance_rate == 1


def test_logits_that_are_no_numbers_are_reported_and_leave_the_text_alone(tiny_target, tmp_path, monkeypatch, caplog):
    write_tiny_tokenizer(write_tiny_model(tmp_path), words="zebra quick brown jumps these")
    monkeypatch.setattr(
        CrossVocabularyDrafter, "_logits", lambda self, _, rows, __: torch.full((len(rows), 9), math.nan)
    )
    with LLM(tiny_target, speculative_config={"model": str(tmp_path), "shape": [2, 1]}) as llm:
        params = [SamplingParams(seed=1, speculate=flag) for flag in (True, False)]
        guessed, plain = llm.generate(["the quick"] * 2, params)
    assert guessed.outputs == plain.outputs
    assert "it gave NaN" in caplog.text


def test_a_conversation_reaches_the_draft_model_in_its_own_format(tiny_target, tmp_path):
    write_tiny_model(tmp_path)
    template = "{% for m in messages %}[{{ m.role }} says] {{ m.content }} [over]{% endfor %}"
    settings = json.loads((tmp_path / "tokenizer_config.json").read_text())
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(settings | {"chat_template": template}))
    target, draft = Tokenizer(tmp_path), Tokenizer(tiny_target)
    turns = [{"role": role, "content": f"I am the {role}."} for role in ("user", "assistant", "user", "assistant")]
    translated = TurnMarkers(target, draft).translate(target.render_chat(turns).removesuffix(" [over]").encode())
    assert draft.render_chat(turns).startswith(translated.decode())
    assert translated.endswith(b"I am the assistant.")


@pytest.mark.weights
def test_gpt2_foresees_smollm_through_text():
    settings = {"model": "distilbert/distilgpt2", "shape": [1]}
    with LLM("HuggingFaceTB/SmolLM2-135M-Instruct", speculative_config=settings) as llm:
        params = [SamplingParams(temperature=0, max_tokens=40, speculate=flag) for flag in (True, False)]
        guessed, plain = llm.generate(["Once upon a time, there was a little girl who"] * 2, params)
    assert guessed.outputs == plain.outputs
    assert guessed.speculation.acceptance_rate > 0.25
