import re

import numpy as np
import pytest

from forerun import InputError
from forerun.config.structured import Constraint
from forerun.sampling.grammar import GrammarCompiler
from forerun.text.tokenizer import Tokenizer

CHOICES = ["", "yes", "yes sir", 'a "b" | c\\', "é\n👩", "<|im_end|>"]
BRACKETS = r"x|\(x\)|\(\(x\)\)|\({3,}x\){3,}"


@pytest.fixture(scope="module")
def tokenizer(tiny_target):
    return Tokenizer(tiny_target)


@pytest.fixture(scope="module")
def compiler(tokenizer):
    return GrammarCompiler(tokenizer, len(tokenizer.hf))


def random_texts(compiler, tokenizer, constraint, count):
    compiled, random = compiler.compile(constraint), np.random.default_rng(0)
    for _ in range(count):
        grammar, tokens = compiled.start(frozenset({tokenizer.eos_token})), []
        while (token := int(random.choice(np.flatnonzero(grammar.allowed())))) != tokenizer.eos_token:
            grammar.advance(token)
            tokens.append(token)
        yield tokenizer.decode(tokens)


def test_each_choice_can_be_written_and_nothing_else(compiler, tokenizer):
    assert set(random_texts(compiler, tokenizer, Constraint("choice", CHOICES), 80)) == set(CHOICES)


@pytest.mark.parametrize(
    ("kind", "source", "pattern"),
    [
        ("regex", r"^[0-9]{3}-(ab|c/d)+$", r"[0-9]{3}-(ab|c/d)+"),
        ("grammar", '# brackets\nroot ::= "x" | open root ")"\nopen ::= "("', BRACKETS),
        ("grammar", 'start: "x" | "(" start ")"', BRACKETS),
        ("grammar", 'start: "é the" <[1]> " the" /[0-9]/ // end', "é the.* the[0-9]"),
    ],
)
def test_any_walk_matches(compiler, tokenizer, kind, source, pattern):
    texts = set(random_texts(compiler, tokenizer, Constraint(kind, source), 20))
    assert len(texts) > 2
    assert all(re.fullmatch(pattern, text) and text.count("(") == text.count(")") for text in texts)


def test_a_dictated_token_hides_no_choice_within_it(compiler, tokenizer):
    assert len(tokenizer.encode(" the", add_special_tokens=False)) == 1
    for source, texts in ('" th" ("e" | "~")', {" the", " th~"}), ('" th" "e"?', {" the", " th"}):
        assert set(random_texts(compiler, tokenizer, Constraint("grammar", f"start: {source}"), 30)) == texts


def test_an_endless_dictated_text_is_worked_out_a_token_at_a_time(compiler, tokenizer):
    source = 'start: /[01]/ loop\nloop: " the the" loop\n%llguidance {"no_forcing": false}'
    grammar = compiler.compile(Constraint("grammar", source)).start(frozenset({tokenizer.eos_token}))
    digit, the = tokenizer.encode("0 the", add_special_tokens=False)
    grammar.advance(digit)
    for _ in range(5):
        assert grammar.forced(()) == grammar.forced([the]) == np.flatnonzero(grammar.allowed()).tolist() == [the]
        grammar.advance(the)
    assert grammar._matcher.compute_ff_tokens() == []


@pytest.mark.parametrize(
    ("kind", "source", "cause"),
    [
        ("regex", "a(?!b)", "pattern a.*look-around"),
        ("regex", "(a", "unclosed group"),
        ("regex", r"[^\s\S]", "no text"),
        ("regex", "x|(a{1000}){1000}", "limit of 4,096"),
        ("regex", "x((a{1000}){1000}){0,1}", "limit of 4,096"),
        ("choice", ["a" * 5000], "limit of 4,096"),
        ("choice", ["abc"] * 20_000, "limit is 65,536"),
        ("grammar", "root ::= word", "'word' not found"),
        ("grammar", "start: word", 'unknown name: "word"'),
        ("grammar", 'start: "\\q"', "syntax is wrong in start"),
        ("grammar", "start: <|nothing|>", "unknown special token"),
        ("grammar", 'a ::= "a"\n' * 2000, "1,024 rules"),
        ("grammar", "root ::= " + "(" * 5000, "recursion"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_what_cannot_be_enforced_is_refused_with_the_cause(compiler, kind, source, cause):
    with pytest.raises(InputError, match=f"The {kind} cannot be enforced: .*{cause}"):
        compiler.compile(Constraint(kind, source))
