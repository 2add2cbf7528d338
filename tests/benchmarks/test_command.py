"""Choosing, saving and resuming, with parts that only count."""

import json
import os

import pytest

from benchmarks import command, run
from benchmarks.part import Part, Unit
from benchmarks.record import hardware_here
from benchmarks.settings import Settings
from forerun.checkpoints.cache.folder import CacheFolder, heads_folder
from forerun.errors import GenerationError


class Bench:
    """Runs the command on two parts of two units. A model in `faults` raises its exception."""

    def __init__(self, path):
        self.path, self.faults, self.measured = path, {}, []
        self.parts = [Part(name, [Unit(name + n, "4 bits", self.measure) for n in "12"], {}) for name in "ab"]

    def measure(self, settings, model):
        if model in self.faults:
            raise self.faults[model]
        self.measured.append(model)
        return {"speed": 1 / 3}

    def __call__(self, *words):
        self.measured = []
        return command.main([*words, "--output", str(self.path)]), self.measured

    def saved(self):
        return [name[:2] for units in json.loads(self.path.read_text())["parts"].values() for name in units]


@pytest.fixture
def bench(tmp_path, monkeypatch):
    bench = Bench(tmp_path / "figures.json")
    monkeypatch.setattr(command, "PARTS", bench.parts)
    monkeypatch.setattr(command, "BUILD", tmp_path / "build")
    monkeypatch.setattr(run, "in_new_process", lambda function, *arguments: function(*arguments))
    return bench


def test_an_interrupted_run_resumes(bench):
    bench.faults = {"b1": KeyboardInterrupt()}
    assert bench() == (130, ["a1", "a2"])
    bench.faults = {}
    assert bench() == (0, ["b1", "b2"])
    assert bench() == (0, [])


def test_a_failed_unit_stops_no_other_and_is_tried_again(bench, capsys):
    bench.faults = {"a1": GenerationError("No memory.")}
    assert bench() == (1, ["a2", "b1", "b2"])
    assert "No memory." in capsys.readouterr().err
    bench.faults = {}
    assert bench() == (0, ["a1"])


def test_parts_and_models_can_be_chosen_and_redone(bench):
    assert bench("b", "--model", "2") == (0, ["b2"])
    assert bench() == (0, ["a1", "a2", "b1"])
    assert bench("a", "--redo") == (0, ["a1", "a2"])
    assert sorted(bench.saved()) == ["a1", "a2", "b1", "b2"]


def test_an_interrupted_redo_leaves_no_old_figure_among_the_new(bench):
    bench()
    bench.faults = {"a1": KeyboardInterrupt()}
    bench("a", "--redo")
    assert bench.saved() == ["b1", "b2"]


def test_other_hardware_replaces_all_figures_or_none(bench, monkeypatch, capsys, tmp_path):
    bench("a")
    before = bench.path.read_text()
    monkeypatch.setattr(run, "hardware_here", lambda: hardware_here() | {"processor": "Abacus"})
    assert bench("b") == (2, [])
    assert "and is 'Abacus'" in capsys.readouterr().err
    assert bench.path.read_text() == before
    assert bench() == (0, ["a1", "a2", "b1", "b2"])
    assert (tmp_path / "build/replaced-figures.json").read_text() == before


def test_other_settings_are_refused_until_all_is_redone(bench, capsys):
    bench("a")
    assert bench("--tokens", "5") == (2, [])
    assert "tokens was 64 and is 5" in capsys.readouterr().err
    assert bench("--tokens", "5", "--redo") == (0, ["a1", "a2", "b1", "b2"])


@pytest.mark.parametrize("text", ["{", "[]", '{"format": 2, "hardware": {}, "settings": {}, "parts": {}}'])
def test_a_file_of_something_else_is_left_alone(bench, text, capsys):
    bench.path.write_text(text)
    assert bench("--redo") == (2, [])
    assert "holds no figures of format 1" in capsys.readouterr().err
    assert bench.path.read_text() == text


@pytest.mark.parametrize(
    ("words", "message"),
    [(["c"], "Choose from a, b"), (["--model", "7B"], "a1, 4 bits"), (["--input", "absent.jsonl"], "absent.jsonl")],
)
def test_a_wrong_choice_is_refused_before_anything_is_saved(bench, words, message, capsys):
    assert bench(*words) == (2, [])
    assert message in capsys.readouterr().err
    assert not bench.path.exists()


def surroundings(settings, model):
    return {"process": os.getpid(), "heads": heads_folder().exists(), "packed": str(CacheFolder().path.resolve())}


@pytest.mark.slow
def test_a_unit_has_its_own_process_with_the_users_packed_weights_but_not_their_heads(tmp_path, monkeypatch):
    monkeypatch.setenv("FORERUN_CACHE", str(tmp_path / "cache"))
    heads_folder().mkdir(parents=True)
    part, record = Part("a", [Unit("model", "4 bits", surroundings)], {}), run.Record()
    assert run.measure_missing([(part, part.units[0])], Settings(scratch=tmp_path), record, tmp_path / "out") == []
    ((_, figures),) = record.results(part)
    assert figures["process"] != os.getpid()
    assert (figures["heads"], figures["packed"]) == (False, str((tmp_path / "cache/packed").resolve()))
    assert (tmp_path / "cache/packed").is_dir()
