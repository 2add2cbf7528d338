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


def accepts(compiler, tokenizer, constraint, text):
    grammar = compiler.compile(constraint).start(frozenset({tokenizer.eos_token}))
    return grammar.is_whole_after(tokenizer.encode(text))


@pytest.mark.parametrize(
    "pattern", [r"\d", r"[\d.]", r"\D", r"[^\d]", r"\w", r"[\w-]", r"\W", r"\s", r"\S", r"\\d|a\/"]
)
def test_a_class_means_the_same_in_a_regex_in_a_grammar_and_in_a_schema(compiler, tokenizer, pattern):
    lark = f'start: "</a>" /{pattern}/ // a/\\d/'
    schema = Constraint("json", {"type": "string", "pattern": f"^({pattern})$"})
    for text in ["7", "\u0663", "\uff17", "a", "é", "_", " ", "\u00a0", "a/"]:
        expected = bool(re.fullmatch(pattern, text, 0 if pattern.lower() == r"\s" else re.ASCII))
        assert accepts(compiler, tokenizer, Constraint("regex", pattern), text) == expected, text
        assert accepts(compiler, tokenizer, Constraint("grammar", lark), "</a>" + text) == expected, text
        assert accepts(compiler, tokenizer, schema, f'"{text}"') == expected, text


@pytest.mark.parametrize(
    ("source", "good", "bad"),
    [
        ('?start: "a" | pair\n?pair: "(" start ")"', ["a", "((a))"], ["(a"]),
        ("// first\n  !start : NUMBER -> number\n%import common.NUMBER", ["1.5"], ["a"]),
        ('root ::= start end\nstart ::= "a"\nend ::= "b"', ["ab"], ["a"]),
        ('start::= "(" start ")" | "x"\nroot ::= start "."', ["(x)."], ["(x)"]),
        (
            'root ::= a-b a_b aB A-B 1st\na-b ::= "1"\na_b ::= "2"\naB ::= "3"\nA-B ::= "4"\n1st ::= "5"',
            ["12345"],
            ["1"],
        ),
        ('root ::= "start: " r0\n# start: x\nr0 ::= "#"', ["start: #"], ["start: "]),
        ('root ::= "a" # one\n  # two\n  | "b"\r\n  | "|"', ["a", "b", "|"], [""]),
        (r'root ::= "\[\u00e9\]\U0001F600\x41\"\\u0041"', ['[é]\U0001f600A"\\u0041'], ["[é]"]),
        (r"root ::= [\u00e0-\u00ff\]\-&&~~/\x5e]+", ["é]-&~/^"], ["a"]),
        ('root ::= "a" . "b"', ["a\nb", "aéb"], ["ab"]),
        ('root ::= word last\nword ::= [a-z]*\nlast ::= [a-c] "1"?', ["za", "zab1", "a"], ["z"]),
        ('root ::= "a"*', ["", "aa"], ["b"]),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_grammar_has_the_texts_that_its_own_dialect_gives_it(compiler, tokenizer, source, good, bad):
    assert [text for text in good + bad if accepts(compiler, tokenizer, Constraint("grammar", source), text)] == good


def test_a_forced_token_hides_no_choice_within_it(compiler, tokenizer):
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
