import json

from forerun import LLM


def test_it_reports_each_task_and_saves_versioned_json(forerun, tiny_target, tiny_drafter, tmp_path):
    rows = tmp_path / "rows.csv"
    rows.write_text("Task,Prompt\n[bold]a,One\n[bold]a,Two\nb,Three\n")
    ended = forerun(
        *("bench", tiny_target, "--speculative-model", tiny_drafter, "--speculative-config", '{"shape": [1, 1]}'),
        *("--input", rows, "--output", tmp_path / "out.json", "--per-task", 1, "--repeats", 2, "--control"),
        *("--max-tokens", 12, "--ignore-eos", "--temperature", 0.7),
    )
    assert ended.status == 0
    assert all(words in ended.out for words in ("[bold]a", "all tasks", "control", "peak memory"))
    saved = json.loads((tmp_path / "out.json").read_text())
    assert (saved["format"], saved["version"], len(saved["requests"])) == ("forerun.bench", 1, 2 * 2 * 3)
    overall = {each["mode"]: each for each in saved["summaries"] if each["task"] is None}
    assert [each["tokens"] for each in overall.values()] == [48] * 3
    assert overall["plain"]["tokens_per_pass"] == overall["control"]["tokens_per_pass"] == 1
    assert overall["speculative"]["tokens_per_pass"] > 1


def test_it_fails_if_speculation_changes_a_text(forerun, tiny_target, monkeypatch, tmp_path):
    generate = LLM.generate

    def faulty(llm, prompts, params, use_tqdm):
        outputs = generate(llm, prompts, params, use_tqdm=use_tqdm)
        outputs[0].outputs[0].token_ids[-1] += params[0].speculate
        return outputs

    monkeypatch.setattr(LLM, "generate", faulty)
    (tmp_path / "rows.txt").write_text("Hello")
    ended = forerun("bench", tiny_target, "--input", tmp_path / "rows.txt", "--max-tokens", 4)
    assert ended.status == 1
    assert "NO" in ended.out
    assert "ids: 1." in ended.err
