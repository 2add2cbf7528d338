import json
import re
import shutil
import sys
from html.parser import HTMLParser

import pytest

from forerun import LLM, SamplingParams, Update
from forerun.cli.printer import Printer

GREEDY = ("--temperature", 0, "--max-tokens", 24, "--ignore-eos")
PARAMS = SamplingParams(temperature=0, max_tokens=24, ignore_eos=True)


@pytest.fixture(scope="module")
def plain(tiny_target):
    with LLM(tiny_target, speculative_model=None) as llm:
        yield llm


@pytest.fixture
def models(tiny_target, tiny_drafter):
    """A fixed tree, so that what is guessed does not depend on the clock."""
    return tiny_target, "--speculative-model", tiny_drafter, "--speculative-config", '{"shape": [2, 1]}'


def user(content):
    return {"role": "user", "content": content}


def answer(llm, *messages):
    return llm.chat(list(messages), PARAMS)[0].outputs[0].text


def ended_line(text):
    return text if text.endswith("\n") else text + "\n"


def test_the_text_goes_to_stdout_and_the_figures_to_stderr(forerun, models, plain):
    ended = forerun("generate", *models, "Hello", "--system", "Be brief", *GREEDY, "--stats")
    assert ended.status == 0
    assert ended.out == ended_line(answer(plain, {"role": "system", "content": "Be brief"}, user("Hello")))
    assert re.search(r"24 tokens, [\d.]+ tokens/s, .* \d+ of \d+ guesses accepted", ended.err)
    assert re.search(r"^Depth.*^1 .*^2 .*^Drafter.*^model ", ended.err, re.S | re.M)
    assert "cut short by --max-tokens" in ended.err


def test_standard_input_is_a_prompt_whatever_its_encoding(forerun, tiny_target, plain):
    ended = forerun("generate", tiny_target, "--raw", *GREEDY, stdin="Café\r\n".encode("utf-16"))
    assert ended.out == ended_line(plain.generate("Café", PARAMS)[0].outputs[0].text)


def test_without_max_tokens_it_writes_to_the_end_of_the_context(forerun, tiny_target):
    ended = forerun("generate", tiny_target, "a", "--raw", "--ignore-eos", "--max-model-len", 60, "--json")
    record = json.loads(ended.out)
    assert record["prompt_tokens"] + record["completion_tokens"] == 60
    assert "cut short by the end of the context" in ended.err


def test_a_model_without_a_template_is_continued_raw_with_a_notice(forerun, tiny_target, plain, tmp_path):
    folder = shutil.copytree(tiny_target, tmp_path / "base", ignore=shutil.ignore_patterns("*.jinja"))
    settings = json.loads((folder / "tokenizer_config.json").read_text())
    settings.pop("chat_template", None)
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    ended = forerun("generate", folder, "Hello", *GREEDY)
    assert ended.out == ended_line(plain.generate("Hello", PARAMS)[0].outputs[0].text)
    assert "no chat template" in ended.err
    refused = forerun("generate", folder, "Hello", "--system", "Be brief")
    assert refused.status == 2
    assert "--chat-template" in refused.err


def test_samples_are_printed_one_after_another(forerun, tiny_target, plain):
    ended = forerun("generate", tiny_target, "Hi", "--raw", "--n", 2, "--seed", 1, "--max-tokens", 8, "--ignore-eos")
    first, second = plain.generate("Hi", SamplingParams(n=2, seed=1, max_tokens=8, ignore_eos=True))[0].outputs
    assert ended.out == f"{ended_line(first.text)}\n--- Sample 2 ---\n{ended_line(second.text)}"


def test_json_carries_logprobs(forerun, tiny_target):
    ended = forerun("generate", tiny_target, "Hello", *GREEDY, "--json", "--logprobs", 2, "--prompt-logprobs", 0)
    record = json.loads(ended.out)
    assert [[each["rank"] for each in position] for position in record["logprobs"]] == [[1, 2]] * 24
    assert len(record["prompt_logprobs"]) == record["prompt_tokens"]


def test_compare_writes_the_same_sampled_text_twice(forerun, models):
    ended = forerun("generate", *models, "Hello", "--compare", "--max-tokens", 16, "--ignore-eos")
    assert ended.status == 0
    assert ended.out == ended.out[: len(ended.out) // 2] * 2
    assert re.search(r"no guesses.*guesses accepted.*texts are the same.*times as fast", ended.err, re.S)


def test_compare_fails_if_speculation_changes_the_text(forerun, models, monkeypatch):
    def stream(llm, turn, trace):
        return llm.stream(turn.prompt.tokens() + [9] * turn.params.speculate, turn.params)

    monkeypatch.setattr(LLM, "stream_turn", stream)
    ended = forerun("generate", *models, "Hello", "--compare", *GREEDY)
    assert ended.status == 1
    assert "texts differ" in ended.err


def test_colour_follows_text_that_was_held_back(capsys):
    printer = Printer(color=True)
    printer.write(Update(0, text="a", token_texts=["a", "bc"], sources=[None, "model"]))
    printer.write(Update(0, text="bcde", token_texts=["d", "e"], sources=["lookup", None]))
    assert capsys.readouterr().out == "a\x1b[32mbc\x1b[0m\x1b[36md\x1b[0me"


def test_model_text_cannot_command_a_terminal(capsys, monkeypatch):
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    text = "[red]\x1b]0;title\x07\r\x9b\n\t"
    Printer(color=False).write(Update(0, text=text, token_texts=[text], sources=[None]))
    assert capsys.readouterr().out == "[red]\\x1b]0;title\\x07\\r\\x9b\n\t"


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.elements, self.text = [], ""
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.elements.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.text += data

    def count(self, tag, *classes):
        return sum(name == tag and set(classes) <= set(each.get("class", "").split()) for name, each in self.elements)


def test_a_trace_draws_every_guess_and_keeps_the_prompt_as_text(forerun, models, tmp_path):
    prompt = "<script>alert(1)</script> $text <img src=x>"
    ended = forerun("generate", *models, prompt, *GREEDY, "--json", "--trace", tmp_path / "trace.html")
    stats = json.loads(ended.out)["speculation"]
    page = Page((tmp_path / "trace.html").read_text(encoding="utf-8"))
    assert prompt in page.text
    assert page.count("script") == page.count("img") == 0
    assert all(each.get("href", "#").startswith("#") for _, each in page.elements)
    assert page.count("figure") == stats["passes"]
    assert page.count("text", "chance") == stats["drafted"] > stats["accepted"] > 0
    assert page.count("g", "lost") == stats["drafted"] - stats["accepted"]
    assert page.count("g", "kept") - page.count("g", "root") == 24


def test_chat_remembers_the_conversation_until_reset(forerun, tiny_target, plain):
    ended = forerun("chat", tiny_target, *GREEDY, stdin=b"Hello\n\nMore\n/reset\nMore\n/exit\nUnread\n")
    first = answer(plain, user("Hello"))
    second = answer(plain, user("Hello"), {"role": "assistant", "content": first}, user("More"))
    assert ended.status == 0
    assert ended.out == "".join(map(ended_line, [first, second, answer(plain, user("More"))]))


def test_chat_goes_on_after_ctrl_c_and_after_a_message_that_is_too_long(forerun, tiny_target, plain, monkeypatch):
    write, interrupts = Printer.write, [KeyboardInterrupt()]

    def interrupt_once(printer, *arguments):
        if interrupts:
            raise interrupts.pop()
        write(printer, *arguments)

    monkeypatch.setattr(Printer, "write", interrupt_once)
    lines = b"Hello\n/reset\n" + b"x" * 500 + b"\nMore\n"
    ended = forerun("chat", tiny_target, *GREEDY, "--max-model-len", 100, stdin=lines)
    assert (ended.status, ended.out) == (0, ended_line(answer(plain, user("More"))))
    assert re.search(r"Stopped\..*Error: .*100", ended.err, re.S)
