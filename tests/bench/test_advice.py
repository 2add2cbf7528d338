import dataclasses
from pathlib import Path

import pytest

from forerun.bench import Reply, Run, summarize
from forerun.bench.advice import advice
from forerun.bench.report import Entrant, read_report
from forerun.files import Row

STORED = read_report(Path(__file__).with_name("report_v1.json"))


def verdict(**speeds):
    """The advice on modes that decoded this many tokens a second in each of two repeats. Plain decodes 10."""
    speeds = {"plain": (10, 10)} | speeds
    runs = [
        Run(mode, repeat, 0, [Row(1, 1, None, {})], [Reply("", 101, 1, 0, 1, 1 + 100 / speed)])
        for mode, repeats in speeds.items()
        for repeat, speed in enumerate(repeats)
    ]
    modes = [Entrant(name=name, description="a draft model", flags=[f"--{name}"]) for name in speeds]
    main = dataclasses.replace(STORED.main, summaries=summarize(runs))
    return "\n".join(advice(dataclasses.replace(STORED, main=main, modes=modes, best="plain", clients=[])))


@pytest.mark.parametrize(
    ("speeds", "tied"),
    [
        ({"a": (20.4, 20.4), "b": (20, 20), "c": (15, 15)}, ["a", "b"]),
        ({"a": (30, 19), "b": (20, 20)}, ["a", "b"]),
        ({"a": (22, 22), "b": (20, 20), "control": (10, 8.5)}, ["a", "b"]),
        ({"a": (10.3, 10.3), "b": (5, 5)}, ["a", "plain"]),
    ],
    ids=["a small lead", "a lead in one repeat", "a lead that the control also has", "no gain"],
)
def test_modes_within_the_noise_cannot_be_told_apart(speeds, tied):
    text = verdict(**speeds)
    assert text.startswith(f"{tied[0]} and {tied[1]} cannot be told apart")
    assert [line.rpartition("--")[2] for line in text.splitlines() if "forerun serve" in line] == tied
    assert "Use " not in text


def test_a_drafter_that_leads_in_every_repeat_is_recommended():
    first = verdict(a=(22, 22), b=(20, 20), control=(10, 10.2)).splitlines()[0]
    assert first == f"Use a, which decodes 2.20 times as fast as plain: forerun serve {STORED.model} --a"


def test_plain_decoding_is_recommended_if_every_drafter_is_slower():
    assert verdict(a=(9, 8)).startswith("Plain decoding was faster than every drafter")
