import pytest

from forerun import LLM


@pytest.mark.slow
def test_it_trains_into_the_cache_where_self_finds_it_and_ends_with_the_speed(
    forerun, tiny_target, tmp_path, monkeypatch
):
    monkeypatch.setenv("FORERUN_CACHE", str(tmp_path))
    data = tmp_path / "data.csv"
    data.write_bytes("Prompt;Text\r\nWhat is that?;\r\n;It is a café.\r\n".encode("utf-16"))
    ended = forerun("train", tiny_target, "--data", data, "--tokens", 6000, "--epochs", 1)
    assert ended.status == 0 and ended.out.startswith(str(tmp_path / "heads"))
    assert "held-out" in ended.err and "all tasks" in ended.err and "NO" not in ended.err
    assert "head" in LLM(tiny_target, speculative_model="[self]").engine.info.drafters


@pytest.mark.parametrize(
    ("rows", "cause"),
    [
        ("", "holds nothing"),
        ('{"prompt": "a"}\n{"question": "b"}', "line 2: A row needs exactly one of prompt, messages and text"),
        ('{"prompt": "a", "text": "b"}', "has prompt and text"),
        ('{"text": 3}', "line 1: text must hold"),
        ('{"text": "a", "system": "b"}', "line 1: A text is read without the chat template"),
        ('{"messages": "hello"}', "line 1: messages must be a list"),
    ],
)
def test_broken_data_is_refused_before_the_model_is_looked_for(forerun, tmp_path, rows, cause):
    (tmp_path / "data.jsonl").write_text(rows)
    ended = forerun("train", tmp_path / "no model", "--data", tmp_path / "data.jsonl")
    assert ended.status == 2 and cause in ended.err


@pytest.mark.parametrize("minutes", ["0", "nan", "inf"])
def test_minutes_must_be_a_real_time(forerun, tiny_target, minutes):
    ended = forerun("train", tiny_target, "--minutes", minutes)
    assert ended.status == 2 and "--minutes" in ended.err
