import base64
import csv
import errno
import itertools
import json
import re
from html.parser import HTMLParser
from xml.etree import ElementTree

import pytest

from forerun import LLM
from forerun.bench import EngineMode, Mode, Reply, suite
from forerun.bench.lineup import Lineup
from forerun.bench.report import read_report
from forerun.errors import GenerationError
from forerun.runtime.runner import Runner
from forerun.startup import loader
from tests.families.conftest import cases as cases

pytestmark = pytest.mark.slow

BRIEF = ("--no-memory", "--temperatures", "none", "--clients", "none", "--repeats", 1)
MARKUP = '</td><script>alert("&amp;")</script>$x^$'


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.texts = set(), []
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)

    def handle_data(self, text):
        self.texts.append(text)


def test_it_reports_each_drafter_task_and_sweep_and_a_plan_reads_that(
    forerun, tiny_target, tiny_drafter, tmp_path, monkeypatch
):
    loaded, load_model = [], loader.load_model
    monkeypatch.setattr(loader, "load_model", lambda *given: loaded.append(given[0].name) or load_model(*given))
    rows, saved = tmp_path / "rows.csv", tmp_path / "out.json"
    rows.write_text("Task,Prompt\n[bold]a,One\n[bold]a,Two\nb,Three\nb,Four\n")
    ended = forerun(
        *("bench", tiny_target, "--speculative-model", tiny_drafter, "--speculative-config", '{"shape": [1, 1]}'),
        *("--input", rows, "--output", saved, "--per-task", 1, "--control", "--no-memory"),
        *("--max-tokens", 12, "--ignore-eos", "--peer", "transformers"),
    )
    assert ended.status == 0
    assert all(
        words in ended.out for words in ("[bold]a", "all tasks", "4 at a time", "temperature 0.7", "forerun serve")
    )
    assert loaded == [str(tiny_target), str(tiny_drafter)]

    report = json.loads(saved.read_text())
    overall = {each["mode"]: each for each in report["main"]["summaries"] if each["task"] is None}
    peers = ["transformers", "transformers assisted", "transformers lookup"]
    assert list(overall) == ["plain", "control", tiny_drafter.name, "lookup", *peers]
    assert {each["tokens"] for each in overall.values()} == {2 * 2 * 12}
    assert overall["plain"]["tokens_per_pass"] == 1 < overall[tiny_drafter.name]["tokens_per_pass"]
    assert [(each["clients"], each["temperature"]) for each in report["clients"] + report["temperatures"]] == [
        (4, 0),
        (1, 0.7),
    ]
    assert "Three" not in saved.read_text()

    planned = forerun(
        "plan", saved, "--tokens-per-day", "1M", "--price-per-hour", 1, "--prompt-tokens", 9, "--answer-tokens", 4
    )
    assert (planned.status, planned.out.split()[0]) == (0, "Measured:")


@pytest.mark.parametrize("family", ["gemma3", "qwen3_5_moe"])
def test_a_model_with_windows_experts_or_recurrent_state_is_measured_and_planned_for(
    forerun, cases, tmp_path, monkeypatch, family
):
    passes, run = [], Runner.run

    def recording(runner, segments, *rest):
        passes.append([token for segment in segments for token in segment.text])
        return run(runner, segments, *rest)

    monkeypatch.setattr(Runner, "run", recording)
    target, rows, saved = cases(family).folder, tmp_path / "rows.txt", tmp_path / "out.json"
    rows.write_text("Hello")
    flags = "--input", rows, "--output", saved, "--max-tokens", 8, "--max-num-seqs", 6, "--speculative-model", target
    roomy = "--gpu-memory-utilization", 0.9  # by default, so small a model would get the state of one text
    assert forerun("bench", target, *flags, *roomy, *BRIEF).status == 0
    assert len(set(max(passes, key=len))) > 20  # rows that are alike would all choose the same experts
    cache = read_report(saved).replica.cache
    assert (cache.window, cache.states) == ((9, 0) if family == "gemma3" else (None, 6))
    load = "--tokens-per-day", "1M", "--price-per-hour", 1, "--prompt-tokens", 9, "--answer-tokens", 4
    planned = forerun("plan", saved, *load, "--max-num-seqs", 8)
    assert planned.status == 0
    assert ("recurrent state of 6 requests" in " ".join(planned.out.split())) == bool(cache.states)


def test_markup_in_a_prompt_or_a_task_stays_text_in_the_page(forerun, tiny_target, tmp_path):
    with open(tmp_path / "rows.csv", "w", newline="") as file:
        csv.writer(file).writerows([["task", "prompt"], ["<b>$x^$", MARKUP], ["b", "Two"]])
    files = "--input", tmp_path / "rows.csv", "--html", tmp_path / "out.html"
    assert forerun("bench", tiny_target, *files, "--max-tokens", 4, "--ignore-eos", *BRIEF).status == 0
    html = (tmp_path / "out.html").read_text()
    page = Page(html)
    assert {MARKUP, "<b>$x^$"} <= set(page.texts)
    assert not page.tags & {"script", "b", "link"}
    [chart] = re.findall(r'src="data:image/svg\+xml;base64,(.*?)"', html)
    assert "<b>$x^$" in ElementTree.fromstring(base64.b64decode(chart)).itertext()


def test_each_modes_memory_is_measured_in_a_new_process(forerun, tiny_target, tmp_path):
    ballast = b"x" * 1_500_000_000
    flags = "--speculative-model", "[ngram]", "--max-tokens", 2, "--per-task", 1, "--output", tmp_path / "out.json"
    (tmp_path / "rows.txt").write_text("Hello")
    assert forerun("bench", tiny_target, "--input", tmp_path / "rows.txt", *flags, *BRIEF[1:]).status == 0
    peaks = [mode["peak_memory_bytes"] for mode in json.loads((tmp_path / "out.json").read_text())["modes"]]
    assert len(peaks) == 2
    assert all(5e7 < peak < len(ballast) for peak in peaks)


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--clients", "2,x"], "--clients takes a list"),
        (["--clients", "0"], "from 1 up"),
        (["--clients", "16"], "the workload has 15"),
        (["--temperatures", "-1"], "temperature"),
        (["--peer", "vllm"], "NAME=URL"),
        (["--peer", "a=ftp://127.0.0.1"], "needs a URL"),
        (["--peer", "plain=http://127.0.0.1"], "is taken"),
        (["--peer", "transformers", "--batch-size", "2"], "one prompt at a time"),
        (["--drafter", "[self]", "--tensor-parallel-size", "2"], "one drafter a run"),
    ],
)
def test_bad_flags_are_refused_before_the_model_is_looked_for(forerun, flags, cause):
    ended = forerun("bench", "./no-such-model", *flags)
    assert (ended.status, cause in ended.err) == (2, True)


def test_it_fails_if_speculation_changes_a_text(forerun, tiny_target, monkeypatch, tmp_path):
    generate = LLM.generate

    def faulty(llm, prompts, params, use_tqdm):
        outputs = generate(llm, prompts, params, use_tqdm=use_tqdm)
        outputs[0].outputs[0].token_ids[-1] += params[0].speculate
        return outputs

    monkeypatch.setattr(LLM, "generate", faulty)
    (tmp_path / "rows.txt").write_text("Hello")
    ended = forerun("bench", tiny_target, "--input", tmp_path / "rows.txt", "--max-tokens", 4, *BRIEF)
    assert ended.status == 1
    assert "NO" in ended.out
    assert "ids: 1." in ended.err


@pytest.fixture
def brief(forerun, tiny_target, tmp_path, monkeypatch):
    monkeypatch.setattr(suite, "measure_bandwidth", lambda device: 1e10)  # which takes seconds
    (tmp_path / "rows.txt").write_text("One\nTwo")
    files = "--input", tmp_path / "rows.txt", "--output", tmp_path / "out.json"
    return lambda *flags: forerun("bench", tiny_target, *files, "--max-tokens", 3, "--ignore-eos", *BRIEF, *flags)


class Dying(Mode):
    def __init__(self, answers):
        self.left = answers

    def check(self, question): ...

    def warm_up(self): ...

    def answer(self, questions):
        self.left -= 1
        if self.left < 0:
            raise GenerationError("It died.")
        return [Reply("", 3, 1, 0, 1, 2) for _ in questions]


def test_a_peer_that_dies_costs_only_its_own_unfinished_trials(brief, tmp_path, monkeypatch):
    monkeypatch.setattr(suite, "transformers_modes", lambda *_: {"early": Dying(1), "late": Dying(2)})
    ended = brief("--peer", "transformers", "--clients", 2, "--html", tmp_path / "out.html")
    report = read_report(tmp_path / "out.json")
    assert (ended.status, len(report.gaps), "Incomplete: early" in ended.out) == (1, 2, True)
    assert [list(each.overall) for each in (report.main, *report.clients)] == [
        ["plain", "auto", "late"],
        ["plain", "auto"],
    ]
    assert "It died." in (tmp_path / "out.html").read_text()


def test_ctrl_c_in_the_sweeps_keeps_the_finished_trials(brief, tmp_path, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr(Lineup, "time_every_size", interrupt)
    assert brief("--clients", 2, "--temperatures", 1).status == 130
    report = read_report(tmp_path / "out.json")
    assert (len(report.main.requests), len(report.clients), report.temperatures) == (4, 1, [])


@pytest.fixture
def interrupt_after(monkeypatch):
    """Ctrl-C comes once the modes have given this many answers."""

    def arrange(count):
        answer, calls = EngineMode.answer, itertools.count()

        def interrupted(mode, questions):
            if next(calls) == count:
                raise KeyboardInterrupt
            return answer(mode, questions)

        monkeypatch.setattr(EngineMode, "answer", interrupted)

    return arrange


def test_ctrl_c_in_the_main_trial_keeps_the_prompts_that_every_mode_has_run(brief, tmp_path, interrupt_after):
    interrupt_after(3)
    ended = brief("--repeats", 2, "--clients", 2, "--html", tmp_path / "out.html")
    report = read_report(tmp_path / "out.json")
    assert (ended.status, "Decoding" in ended.out, "1 of its 4 rounds" in ended.out) == (130, True, True)
    assert [(each.mode, each.id) for each in report.main.requests] == [("plain", 1), ("auto", 1)]
    assert (report.main.repeats, report.clients) == (1, [])
    assert "1 of its 4 rounds" in (tmp_path / "out.html").read_text()


def test_ctrl_c_in_a_sweeps_trial_keeps_its_finished_rounds_and_starts_no_other(brief, tmp_path, interrupt_after):
    interrupt_after(6)
    assert brief("--temperatures", "1,2").status == 130
    report = read_report(tmp_path / "out.json")
    assert [len(each.requests) for each in (report.main, *report.temperatures)] == [4, 2]


def test_ctrl_c_before_any_round_is_finished_writes_no_report(brief, tmp_path, interrupt_after):
    interrupt_after(1)
    assert (brief().status, (tmp_path / "out.json").exists()) == (130, False)


def test_a_full_disk_under_the_json_loses_neither_the_page_nor_the_tables(brief, tmp_path, monkeypatch):
    def fill(_):
        if (tmp_path / ".out.json.forerun.partial").exists():
            raise OSError(errno.ENOSPC, "No space left")

    monkeypatch.setattr("os.fsync", fill)
    ended = brief("--html", tmp_path / "out.html")
    assert (ended.status, "disk is full" in ended.err, "Decoding" in ended.out) == (1, True, True)
    assert (tmp_path / "out.html").exists()


def test_answers_of_one_token_recommend_no_drafter(brief):
    ended = brief("--max-tokens", 1)
    assert (ended.status, "nothing to guess" in ended.out, "forerun serve" in ended.out) == (0, True, False)
