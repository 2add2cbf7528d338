import json
import logging
import re
import signal
import socket
from contextlib import closing

import openai
import psutil
import pytest

from forerun.cli import main
from forerun.cli.vllm_flags import translate
from forerun.errors import InputError
from forerun.server import logs
from forerun.server.port import claim_port
from tests.server.process import PATIENCE, running_server, wait_until
from tests.server.scripted import scripted_server


def refuses_connections(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) != 0


@pytest.mark.slow
def test_sigterm_lets_an_open_stream_finish_and_exits_with_zero(tiny_target, tmp_path):
    flags = ["--api-key", "mine", "--max-num-seqs", "1", "--shutdown-timeout", str(PATIENCE)]
    with running_server(tiny_target, *flags, key="overridden", log=tmp_path / "log") as server:
        assert server.call("/v1/models")[0] == 401
        stream = server.client.with_options(api_key="mine").completions.create(
            model=str(tiny_target), prompt="a", n=2, max_tokens=400, stream=True, extra_body={"ignore_eos": True}
        )
        server.process.send_signal(signal.SIGTERM)
        assert [chunk.choices[0].finish_reason for chunk in stream].count("length") == 2
        assert server.process.wait(PATIENCE) == 0


ENDLESS_DOWNLOAD = """
import threading
from concurrent.futures import ThreadPoolExecutor
from forerun.server.models.language import LanguageModel

def download(*_):
    fetched = ThreadPoolExecutor().submit(threading.Event().wait)  # as huggingface_hub does
    print("Downloading", flush=True)
    fetched.result()

LanguageModel.start_engine = download
"""


@pytest.mark.slow
def test_sigterm_does_not_wait_for_a_download(tiny_target, tmp_path):
    flags = ["--idle-timeout", "60", "--shutdown-timeout", "0"]
    with (
        running_server(tiny_target, *flags, key="key", log=tmp_path / "log", prelude=ENDLESS_DOWNLOAD) as server,
        closing(server.send("/v1/completions", {"prompt": "a"})) as waiting,
    ):
        wait_until(lambda: "Downloading" in server.log.read_text())
        server.process.send_signal(signal.SIGTERM)
        assert (waiting.getresponse().status, server.process.wait(PATIENCE)) == (503, 0)


@pytest.mark.ranks
def test_a_killed_rank_ends_a_stream_with_an_error_event_and_a_stop_still_logs_no_traceback(tiny_target, tmp_path):
    flags = ["-tp", "2", "--max-num-seqs", "1", "--shutdown-timeout", "0"]
    with running_server(tiny_target, *flags, key="key", log=tmp_path / "log") as server:
        (rank,) = [child for child in psutil.Process(server.process.pid).children() if "Follower" in child.cmdline()]
        # Far less than the minutes after which a rank's silence alone would end a pass.
        stream = server.client.with_options(timeout=20).completions.create(
            model=str(tiny_target), prompt="a", n=16, max_tokens=500, stream=True, extra_body={"ignore_eos": True}
        )
        next(stream)
        rank.kill()
        with pytest.raises(openai.APIError, match="Rank 1 was killed") as raised:
            list(stream)
        assert raised.value.code == "engine_stopped"
        unfinished = server.send("/v1/completions", b"{", **{"Content-Length": "2"})
        assert server.call("/health")[0] == 503
        server.process.send_signal(signal.SIGINT)
        assert server.process.wait(PATIENCE) == 0
        unfinished.close()
    assert "Traceback" not in server.log.read_text() and server.log.read_text().endswith(" INFO Stopped.\n")


def test_the_log_gives_times_and_the_settings_in_force(server):
    server.call("/health")
    log = server.log.read_text()
    lines = log[log.rindex("\n", 0, log.index("INFO Loading")) + 1 :].splitlines()
    assert all(re.match(r"\d{4}-\d\d-\d\d \d\d:\d\d:\d\d\.\d{3} (INFO|WARNING) ", line) for line in lines)
    facts = [
        "Loaded tiny in",
        "max_num_seqs=8",
        "max_logprobs=20",
        "api_keys=1",
        "context is 512 tokens",
        "GET /health",
    ]
    assert [fact for fact in facts if fact not in log] == []


def test_a_slow_load_reports_its_progress(monkeypatch, caplog):
    monkeypatch.setattr(logs, "_PROGRESS_SECONDS", 0.001)
    with caplog.at_level(logging.INFO, "forerun"), logs.loading_progress("tiny"):
        wait_until(lambda: len(caplog.messages) > 2)
    assert caplog.messages[0] == "Loading tiny." and caplog.messages[-1].startswith("Loaded tiny in")
    assert all(re.match(r"Still loading tiny after .* GB in memory", line) for line in caplog.messages[1:-1])


@pytest.mark.parametrize("second_signal", [False, True])
def test_a_draining_server_refuses_newcomers_and_a_second_signal_ends_the_rest(tiny_target, second_signal):
    with scripted_server(tiny_target, shutdown_timeout=PATIENCE) as server:
        server.worker.hold()
        stream = server.client.completions.create(model="tiny", prompt="a", stream=True)
        server.server.handle_exit(signal.SIGTERM, None)
        wait_until(lambda: refuses_connections(server.port))
        if second_signal:
            server.server.handle_exit(signal.SIGTERM, None)
            with pytest.raises(openai.APIError, match="shutting down"):
                list(stream)
        else:
            server.worker.release()
            assert "".join(chunk.choices[0].text for chunk in stream) == "x" * 16


def test_a_port_in_use_is_reported_before_the_model_is_even_sought(capsys, tmp_path):
    with claim_port("127.0.0.1", 0) as loading:
        port = loading.getsockname()[1]
        with pytest.raises(SystemExit) as exit:
            main(["serve", str(tmp_path / "missing"), "--port", str(port)])
    assert exit.value.code == 2
    assert f"Port {port} on 127.0.0.1 is in use" in capsys.readouterr().err


def test_an_empty_key_is_refused_rather_than_leaving_the_server_open(capsys, tmp_path):
    with pytest.raises(SystemExit):
        main(["serve", str(tmp_path / "missing"), "--api-key", ""])
    assert "API key is empty" in capsys.readouterr().err


def test_dotted_flags_are_gathered_into_one_object():
    theirs = (
        'm --speculative_config {"lookup":true} -sc.num-speculative-tokens=3 --spec-model a.b --host 0.0.0.0 '
        "-cc.mode 3 --hf-overrides.rope_scaling.factor 4.0 --hf-overrides.max_position_embeddings 8K "
        "--hf-overrides.eos+ 1,2"
    )
    model, *words = translate(theirs.split())
    flags = dict(zip(words[::2], words[1::2], strict=True))
    assert json.loads(flags.pop("--speculative-config")) == {
        "lookup": True,
        "num_speculative_tokens": 3,
        "model": "a.b",
    }
    overrides = {"rope_scaling": {"factor": 4.0}, "max_position_embeddings": 8192, "eos": [1, 2]}
    assert json.loads(flags.pop("--hf-overrides")) == overrides
    assert (model, flags) == ("m", {"--host": "0.0.0.0"})


def test_vllm_command_lines_are_respelled_and_idle_flags_noticed(capsys):
    theirs = "--model m --swap-space 4 --max_model_len=8 --dtype=half --api-key a b --trust-remote-code -tp=1"
    assert " ".join(translate(theirs.split())) == (
        "m --max-model-len=8 --dtype float16 --api-key a --api-key b --tensor-parallel-size=1"
    )
    notices = capsys.readouterr().err
    assert all(flag in notices for flag in ("--swap-space", "--trust-remote-code"))
    assert translate(["--api-key", "a", "m"]) == ["--api-key", "a", "m"]
    with pytest.raises(InputError, match="--tokenizer-mode must be 'auto'"):
        translate(["m", "--tokenizer-mode", "slow"])
