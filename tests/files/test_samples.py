import pytest

from forerun.files.samples import read_samples

ASKED = [{"role": "user", "content": "Why, then?"}]
LOG = [*ASKED, {"role": "assistant", "content": "So."}]
LOG_JSON = '[{"role": "user", "content": "Why, then?"}, {"role": "assistant", "content": "So."}]'
ROWS = ['{"prompt": "Why, then?"}', '{"text": "A café."}', f'{{"messages": {LOG_JSON}}}']
LOG_CELL = '"' + LOG_JSON.replace('"', '""') + '"'


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("data.jsonl", "\n".join(ROWS)),
        ("data.json", f"[{', '.join(ROWS)}]"),
        ("data.csv", f'prompt,text,messages\n"Why, then?",,\n,A café.,\n,,{LOG_CELL}\n'),
        ("data.tsv", f"prompt\ttext\tmessages\nWhy, then?\n\tA café.\n\t\t{LOG_CELL}\n"),
    ],
)
def test_each_format_gives_the_same_prompt_text_and_log(tmp_path, name, content):
    (tmp_path / name).write_text(content, "utf-8")
    assert [sample.content for sample in read_samples(tmp_path / name)] == [ASKED, "A café.", LOG]


def test_each_line_of_a_text_file_is_a_prompt(tmp_path):
    (tmp_path / "data.txt").write_text("Why, then?\n\nWhy, then?\n")
    assert [sample.content for sample in read_samples(tmp_path / "data.txt")] == [ASKED, ASKED]


def test_a_field_that_training_does_not_use_is_named(tmp_path, caplog):
    (tmp_path / "data.jsonl").write_text('{"prompt": "Why, then?", "completion": "So."}')
    read_samples(tmp_path / "data.jsonl")
    assert "completion is not used" in caplog.text
