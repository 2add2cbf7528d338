import json
import os
import re
from dataclasses import replace
from itertools import pairwise

import pytest
from prompt_toolkit.application import create_app_session
from prompt_toolkit.input import create_pipe_input
from prompt_toolkit.output import DummyOutput

from forerun.cli.dialogue.keyboard import Command, read_messages
from tests.cli.scripted import script
from tests.server.scripted import ScriptedWorker, scripted_server

THINKING = "<think>\nLet me see.\n</think>\n\nYes."
CTRL_C, CTRL_D, ALT_ENTER = "\x03", "\x04", "\x1b\r"


def dim_and_plain(out):
    dimmed = re.compile(r"\x1b\[2m(.*?)\x1b\[0m", re.DOTALL)
    return "".join(dimmed.findall(out)).strip(), dimmed.sub("", out).strip()


def test_a_paste_is_one_message_and_ctrl_c_clears_the_line(monkeypatch, capsys):
    monkeypatch.setattr("sys.stdin.isatty", lambda: True, raising=False)
    monkeypatch.setattr("prompt_toolkit.output.create_output", lambda **_: DummyOutput())
    keys = f"unsent{CTRL_C}\x1b[200~\r  if a:\r    /reset\r\x1b[201~\r"
    keys += f"\r/rest\r/reset\r /reset\rone{ALT_ENTER}two\r{CTRL_D}"
    with create_pipe_input() as keyboard, create_app_session(keyboard):
        keyboard.send_text(keys)
        assert list(read_messages(["/reset"])) == ["  if a:\n    /reset", Command("/reset"), "/reset", "one\ntwo"]
    assert "To send /rest as a message" in capsys.readouterr().err


def test_thoughts_are_dimmed_in_colour_and_exact_in_a_pipe(forerun, tiny_target, monkeypatch):
    prompts = script(monkeypatch, THINKING)
    ended = forerun("chat", tiny_target, "--color", stdin=b"/help\nHi\n")
    assert (dim_and_plain(ended.out), "Alt-Enter" in ended.err, len(prompts)) == (("Let me see.", "Yes."), True, 1)
    assert forerun("chat", tiny_target, stdin=b"Hi\n").out == THINKING + "\n"


@pytest.mark.parametrize("parser", [None, "auto"])
def test_a_running_server_is_given_the_flags_and_the_conversation(forerun, tiny_target, monkeypatch, parser):
    settings = {"reasoning_parser": parser, "api_keys": ("key",), "override_generation_config": {"top_k": 5}}
    with scripted_server(tiny_target, **settings) as server:
        server.worker.text = THINKING
        url = f"http://127.0.0.1:{server.port}"
        for name in {"FORERUN_API_KEY", "VLLM_API_KEY"} & os.environ.keys():
            monkeypatch.delenv(name)
        assert "Put it in FORERUN_API_KEY" in forerun("chat", "--url", url).err
        monkeypatch.setenv("FORERUN_API_KEY", "key")
        assert "only tiny" in forerun("chat", "other", "--url", url).err
        lines = b"One\n" + b"x " * 40_000 + b"\nTwo\n"
        ended = forerun("chat", "--url", url, "--color", "--system", "Be brief", "--seed", 3, stdin=lines)
        last = server.worker.admitted[-1]
        prompt = server.engine.tokenizer.decode(last.tokens)
    assert (ended.status, "maximum context length" in ended.err) == (0, True)
    assert [each.split() for each in dim_and_plain(ended.out)] == [["Let", "me", "see."] * 2, ["Yes."] * 2]
    assert re.search(r"Be brief.*One.*Yes\..*Two", prompt, re.DOTALL) and "x x" not in prompt
    assert (last.params.seed, last.params.top_k) == (3, 5)


def turns_in(prompt):
    return re.findall(r"<\|im_start\|>(\w+)\n(.*?)<\|im_end\|>", prompt, re.DOTALL)


def test_set_changes_later_answers_and_a_bad_value_changes_nothing(forerun, tiny_target, monkeypatch):
    prompts = script(monkeypatch, "ABCDEF")
    lines = [
        *("/set max-tokens 2", "/set system Be brief.", "Hi"),
        *("/set max_tokens many", "/set temprature 1", "/set top_p 2", "Hi"),
        *("/set max_tokens", "/set system", "/set stop E", "/set temperature .5", "/reset", "Hi"),
    ]
    ended = forerun("chat", tiny_target, stdin="\n".join(lines).encode())
    assert ended.out.split() == ["AB", "AB", "ABCD"]
    assert [turns_in(prompt)[0] for prompt in prompts] == [("system", "Be brief.")] * 2 + [("user", "Hi")]
    for told in ("max_tokens must be a whole number", "Did you mean 'temperature'", "top_p must be", "temperature 0.5"):
        assert told in ended.err


SAVED_IN_VERSION_1 = {
    "version": 1,
    "settings": {"seed": 7},
    "messages": [
        {"role": "system", "content": "Sé breve."},
        {"role": "user", "content": "Hi"},
        {"role": "assistant", "content": "Yes."},
    ],
}


def test_save_writes_a_private_file_and_replaces_none_but_its_own(forerun, tiny_target, monkeypatch, tmp_path):
    script(monkeypatch, "Yes.")
    monkeypatch.chdir(tmp_path)
    (tmp_path / "notes").write_text("mine")
    lines = b"/save a chat\nHi\n/save notes\n/save no/folder\n/save 'a chat'\n/reset\n/save a chat\n"
    ended = forerun("chat", tiny_target, "--seed", 7, "--system", "Sé breve.", stdin=lines)
    assert (ended.status, ended.err.count(" exists, "), "no folder" in ended.err) == (0, 2, True)
    assert json.loads((tmp_path / "a chat").read_bytes()) == SAVED_IN_VERSION_1
    assert ((tmp_path / "a chat").stat().st_mode & 0o777, (tmp_path / "notes").read_text()) == (0o600, "mine")


def test_load_goes_on_with_a_conversation_and_a_bad_file_loses_nothing(forerun, tiny_target, monkeypatch, tmp_path):
    prompts = script(monkeypatch, "No.")
    monkeypatch.chdir(tmp_path)
    (tmp_path / "good").write_text(json.dumps(SAVED_IN_VERSION_1), encoding="utf-16")
    bad = {
        "\n{": "line 2",
        '[{"role": "user"}]': "messages.0.content",
        '{"version": 2, "messages": []}': "version",
        '{"settings": {"top_p": 2}, "messages": []}': "top_p must be",
        "9" * 5000: "4 is not JSON",
    }
    for number, text in enumerate(bad):
        (tmp_path / str(number)).write_text(text)
    os.mkfifo(tmp_path / "pipe")
    with (tmp_path / "model.gguf").open("wb") as model:
        model.truncate(65 << 20)
    loads = "".join(f"/load {name}\n" for name in ("good", *range(len(bad)), "pipe", "model.gguf", "lost"))
    ended = forerun("chat", tiny_target, stdin=f"{loads}More\n".encode())
    assert ended.err.count("a file of up to") == 2
    assert [cause for cause in [*bad.values(), "No such file", "seed 7"] if cause not in ended.err] == []
    assert turns_in(*prompts) == [("system", "Sé breve."), ("user", "Hi"), ("assistant", "Yes."), ("user", "More")]


def test_load_keeps_the_flags_but_no_setting_of_the_conversation_before(forerun, tiny_target, monkeypatch, tmp_path):
    script(monkeypatch, "No.")
    monkeypatch.chdir(tmp_path)
    (tmp_path / "first").write_text(json.dumps(SAVED_IN_VERSION_1))
    (tmp_path / "second").write_text("[]")
    forerun("chat", tiny_target, "--top-k", 3, stdin=b"/load first\n/load second\n/save second\n")
    assert json.loads((tmp_path / "second").read_bytes()) == {"version": 1, "settings": {"top_k": 3}, "messages": []}


@pytest.mark.parametrize("remote", [False, True])
def test_a_full_context_drops_whole_turns_from_the_oldest(forerun, tiny_target, monkeypatch, tmp_path, remote):
    questions = [f"{number:02}" + "Q" * 38 for number in range(12)]
    lines = "\n".join([*questions[:2], "X" * 600, *questions[2:], f"/save {tmp_path / 'all'}"]).encode()
    monkeypatch.setattr(ScriptedWorker, "info", replace(ScriptedWorker.info, max_model_len=512))
    if remote:
        with scripted_server(tiny_target) as server:
            server.worker.text = "A" * 50
            ended = forerun("chat", "--url", f"http://127.0.0.1:{server.port}", "--system", "S", stdin=lines)
            prompts = [server.engine.tokenizer.decode(each.tokens, False) for each in server.worker.admitted]
    else:
        prompts = script(monkeypatch, "A" * 50)
        ended = forerun("chat", tiny_target, "--system", "S", stdin=lines)
    assert ended.out.split() == ["A" * 50] * 12
    seen = [[text for role, text in turns_in(prompt) if role != "assistant"] for prompt in prompts]
    assert seen[2] == ["S", *questions[:3]]  # The question that was too long by itself cost no turn.
    assert all(texts == ["S", *questions[last + 2 - len(texts) : last + 1]] for last, texts in enumerate(seen))
    drops = sum(before[1] != after[1] for before, after in pairwise(seen))
    assert 0 < ended.err.count("The context is full") == drops <= 5
    assert len(json.loads((tmp_path / "all").read_bytes())["messages"]) == 25


def test_each_session_is_one_user_of_a_server(forerun, tiny_target):
    with scripted_server(tiny_target) as server:
        server.worker.text = "Yes"
        for _ in range(2):
            forerun("chat", "--url", f"http://127.0.0.1:{server.port}", stdin=b"One\nTwo\n")
        users = [each.scope.user for each in server.worker.admitted]
    assert None not in users and users[0] == users[1] != users[2] == users[3]
