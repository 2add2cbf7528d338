import pytest

from forerun import InputError
from forerun.bench import read_workload

TASKS = ["code", "translation", "summarization", "creative", "math"]


def test_the_built_in_workload_takes_five_tasks_in_turn():
    assert [row.task for row in read_workload()] == TASKS * 3
    assert [row.task for row in read_workload(per_task=1)] == TASKS


def test_tasks_are_matched_in_any_letter_case_and_may_be_missing(tmp_path):
    (tmp_path / "rows.csv").write_text("task,prompt\nMath,a\nmath ,b\n,c\n")
    assert [row.task for row in read_workload(tmp_path / "rows.csv")] == ["math", "other", "math"]


@pytest.mark.parametrize("row", ['{"task": "a"}', '{"prompt": "a", "n": 2}', '{"prompt": "a", "top_p": 3}'])
def test_one_bad_row_stops_a_benchmark(tmp_path, row):
    (tmp_path / "rows.jsonl").write_text('{"prompt": "a"}\n' + row)
    with pytest.raises(InputError, match=r"rows\.jsonl, line 2"):
        read_workload(tmp_path / "rows.jsonl")
