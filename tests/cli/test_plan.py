import json
from pathlib import Path

import pytest

STORED = Path(__file__).parents[1] / "bench" / "report_v1.json"
LOAD = ("--tokens-per-day", "2M", "--price-per-hour", 0.1, "--prompt-tokens", 20, "--answer-tokens", 8)


def test_a_stored_report_of_version_1_is_planned_from(forerun, tmp_path):
    ended = forerun("plan", STORED, *LOAD, "--output", tmp_path / "plan.json")
    plan = json.loads((tmp_path / "plan.json").read_text())
    assert (ended.status, plan["format"], plan["estimate"]) == (0, "forerun.plan", False)
    assert plan["plain"]["yearly_cost"] == pytest.approx(876 * plan["plain"]["replicas"])
    assert "ESTIMATE" not in ended.out


@pytest.mark.slow
@pytest.mark.parametrize(
    "subject",
    [("llama-3-70b", "--hardware", "h100", "--tensor-parallel-size", 4), ("llama-3-8b", "--benchmark", STORED)],
)
def test_what_was_not_measured_is_labelled_an_estimate(forerun, subject):
    ended = forerun("plan", *subject, *LOAD)
    assert (ended.status, ended.out.startswith("ROOFLINE ESTIMATE")) == (0, True)


def test_an_estimate_for_the_measured_model_keeps_its_quantization(forerun, tmp_path):
    report = json.loads(STORED.read_text()) | {"model": "llama-3-8b", "engine": {"quantization": "int4"}}
    (tmp_path / "bench.json").write_text(json.dumps(report))
    assert "llama-3-8b in int4" in forerun("plan", tmp_path / "bench.json", *LOAD, "--hardware", "l4").out


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda report: report.update(version=2), "version 2"),
        (lambda report: report.pop("format"), "not a benchmark"),
        (lambda report: report["replica"].pop("pages"), "replica.pages"),
        (lambda report: report["replica"].update(pages=0), "replica"),
        (lambda report: report["replica"]["costs"].update(window=64), "window pages"),
        (lambda report: report["replica"]["costs"].update(seconds=[]), "replica.costs"),
        (lambda report: report["replica"]["gains"].update(stretch=[float("nan")]), "replica.gains"),
    ],
)
def test_a_damaged_report_is_refused_with_the_cause(forerun, tmp_path, change, cause):
    change(report := json.loads(STORED.read_text()))
    (tmp_path / "bench.json").write_text(json.dumps(report))
    ended = forerun("plan", tmp_path / "bench.json", *LOAD)
    assert (ended.status, cause in ended.err) == (2, True)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["llama-3-8b"], "Give --hardware"),
        (["llama-3-8b", "--hardware", "tpu"], "one of h200"),
        (["llama-3-8b", "--hardware", "h100", "--benchmark", STORED], "each name a machine"),
        ([""], "model"),
        (["missing.json"], "cannot be read"),
        ([STORED, "--peak-factor", "nan"], "--peak-factor"),
        ([STORED, "--tokens-per-day", "lots"], "2.5M"),
        ([STORED, "--shared-tokens", 20], "must be less"),
    ],
)
def test_bad_arguments_name_their_cause(forerun, arguments, cause):
    ended = forerun("plan", *LOAD, *arguments)
    assert (ended.status, cause in ended.err) == (2, True)


@pytest.mark.slow
@pytest.mark.parametrize("release", ["597186b", "1d5e469"])
def test_a_report_of_an_earlier_release_gives_the_plan_that_it_gave_then(forerun, tmp_path, release):
    """That commit's own code wrote both files."""
    reports = Path(__file__).with_name("reports")
    load = "--tokens-per-day", "100k", "--price-per-hour", 1, "--prompt-tokens", 20, "--answer-tokens", 20
    assert forerun("plan", reports / f"bench_{release}.json", *load, "--output", tmp_path / "plan.json").status == 0
    then, now = (json.loads(path.read_text()) for path in (reports / f"plan_{release}.json", tmp_path / "plan.json"))
    assert [now[key] for key in ("format", "version", "demand")] == [
        then[key] for key in ("format", "version", "demand")
    ]
    for mode in "plain", "speculative":
        assert now[mode].keys() >= then[mode].keys()
        assert (now[mode]["replicas"], now[mode]["yearly_cost"]) == (then[mode]["replicas"], then[mode]["yearly_cost"])
