import os
import re

import pytest
from prompt_toolkit.application import create_app_session
from prompt_toolkit.input import create_pipe_input
from prompt_toolkit.output import DummyOutput

from forerun.cli.dialogue.keyboard import read_messages
from tests.cli.scripted import script
from tests.server.scripted import scripted_server

THINKING = "<think>\nLet me see.\n</think>\n\nYes."
CTRL_C, CTRL_D, ALT_ENTER = "\x03", "\x04", "\x1b\r"


def dim_and_plain(out):
    dimmed = re.compile(r"\x1b\[2m(.*?)\x1b\[0m", re.DOTALL)
    return "".join(dimmed.findall(out)).strip(), dimmed.sub("", out).strip()


def test_a_paste_is_one_message_and_ctrl_c_clears_the_line(monkeypatch, capsys):
    monkeypatch.setattr("sys.stdin.isatty", lambda: True, raising=False)
    monkeypatch.setattr("prompt_toolkit.output.create_output", lambda **_: DummyOutput())
    keys = f"unsent{CTRL_C}\x1b[200~\r  if a:\r    /reset\r\x1b[201~\r\r/rest\r/reset\rone{ALT_ENTER}two\r{CTRL_D}"
    with create_pipe_input() as keyboard, create_app_session(keyboard):
        keyboard.send_text(keys)
        assert list(read_messages(["/reset"])) == ["  if a:\n    /reset", "/reset", "one\ntwo"]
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
