import gzip
import json

import pytest

from forerun import InputError, SamplingParams
from forerun.files import read_prompts

PROMPTS = ['Say "café", twice', "Two; or more"]
CLEAN = {
    "rows.txt": 'Say "café", twice\nTwo; or more\n',
    "rows.jsonl": '{"prompt": "Say \\"café\\", twice"}\n{"prompt": "Two; or more"}\n',
    "rows.json": '[\n {"prompt": "Say \\"café\\", twice"},\n "Two; or more"\n]\n',
    "wrapped.json": '{"prompts": ["Say \\"café\\", twice",\n"Two; or more"]}\n',
    "lines.json": '{"Prompt": "Say \\"café\\", twice"}\n{"PROMPT": "Two; or more"}\n',
    "no_suffix": '{"prompt": "Say \\"café\\", twice"}\n{"prompt": "Two; or more"}\n',
    "rows.csv": 'id,prompt\n1,"Say ""café"", twice"\n2,Two; or more\n',
    "one_column.csv": 'prompt\n"Say ""café"", twice"\nTwo; or more\n',
    "spaced.csv": 'id, prompt\n1, "Say ""café"", twice"\n2, Two; or more\n',
    "SEMICOLONS.CSV": 'sep=;\nMy list;\n"ID";"Prompt"\n1;"Say ""café"", twice"\n;\n2;"Two; or more"\n',
    "tabs.txt": 'id\tprompt\n1\tSay "café", twice\n2\tTwo; or more\n',
}
SAVED = {
    "utf-8": str.encode,
    "mark": lambda text: text.encode("utf-8-sig"),
    "utf-16": lambda text: text.replace("\n", "\r\n").encode("utf-16"),
    "utf-16 without a mark": lambda text: text.encode("utf-16-be"),
    "windows-1252": lambda text: text.encode("cp1252"),
    "blank lines": lambda text: ("\n" + text.replace("\n", "\n \n")).encode(),
    "no final newline": lambda text: text.rstrip().encode(),
}


@pytest.fixture
def read(tmp_path):
    def read(name, content, encoding=None):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return read_prompts(tmp_path / name, encoding)

    return read


@pytest.mark.parametrize("name", CLEAN)
@pytest.mark.parametrize("saved", SAVED)
def test_a_file_reads_the_same_however_it_was_saved(read, name, saved):
    rows = read(name, SAVED[saved](CLEAN[name]))
    assert [row.conversation() for row in rows] == [[{"role": "user", "content": prompt}] for prompt in PROMPTS]
    assert [str(row.id) for row in rows] == ["1", "2"]


def test_a_lone_column_keeps_the_commas_that_a_semicolon_spreadsheet_leaves_unquoted(read):
    rows = read("rows.csv", 'Prompt\r\nYes, no\r\n"Two; or more"\r\n')
    assert [row.request["prompt"] for row in rows] == ["Yes, no", "Two; or more"]


def test_cells_become_settings_but_prompts_and_ids_stay_text(read):
    first, second = read(
        "rows.csv",
        "id;prompt;Temperature;Max Tokens;ignore-eos;stop\n"
        '007;"42\r\n43";0,5;8.0;TRUE;"[""a"", ""b""]"\nb;true;;;; 1\n',
    )
    assert (first.id, first.request["prompt"], second.request["prompt"], second.line) == ("007", "42\n43", "true", 4)
    defaults = SamplingParams(top_k=5)
    assert first.params(defaults) == SamplingParams(
        top_k=5, temperature=0.5, max_tokens=8, ignore_eos=True, stop=["a", "b"]
    )
    assert second.params(defaults) == SamplingParams(top_k=5, stop=" 1")


def test_json_from_a_data_frame_has_nulls_and_whole_floats(read):
    [row] = read("rows.jsonl", '{"id": 3.0, "prompt": "a", "max_tokens": 8.0, "seed": null, "top_p": "0.5"}')
    assert (str(row.id), row.params(SamplingParams(seed=1))) == ("3", SamplingParams(seed=1, max_tokens=8, top_p=0.5))


@pytest.mark.parametrize("cell", ["1,000", "1.000", "nan", "NaN", "many"])
def test_an_unclear_number_is_not_guessed_at(read, cell):
    [row] = read("rows.csv", f"prompt;max_tokens\na;{cell}")
    with pytest.raises(InputError, match="max_tokens"):
        row.params(SamplingParams())


def test_a_rows_own_system_message_wins(read):
    rows = read("rows.jsonl", '{"prompt": "a"}\n{"prompt": "a", "system": "own"}')
    assert [row.conversation("flag")[0]["content"] for row in rows] == ["flag", "own"]


def test_a_misspelt_field_gets_one_warning(read, caplog):
    read("rows.jsonl", '{"prompt": "a", "temprature": 0, "source": "me"}\n' * 2)
    [warning] = caplog.messages
    assert warning.endswith("The field temprature is not used. Did you mean temperature?")


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", '{"prompt": "a"}\n\n{"prompt": "b"\n{"prompt": "c"}\n', "line 3: .*ends too soon"),
        ("a.jsonl", '{"prompt": "a"}\n{"prompt": "b', "line 2: .*not valid JSON"),
        ("a.jsonl", '{"prompt": "a"}\n7\n', "line 2: .*must be an object"),
        ("a.jsonl", '{"id": 1, "prompt": "a"}\n{"id": "1", "prompt": "b"}', "line 2: .*also that of line 1"),
        ("a.jsonl", '{"id": [], "prompt": "a"}', "line 1: An id must be"),
        ("a.jsonl", '{"question": "a"}', "line 1: .*only question"),
        ("a.json", '[\n{"prompt": "a"},\n{"prompt": b}\n]', "line 3: .*not valid JSON"),
        ("a.json", '["a",\n"b"', "line 2: .*cut short"),
        ("a.json", "[" * 100_000, "line 1: .*nested too deeply"),
        ("a.csv", "id,prompt\n1,fine\n2,Yes, no\n", "line 3: .*double quotes"),
        ("a.csv", 'prompt\nfine\n"open\nmore\n', "line 3: A quoted cell is broken"),
        ("a.csv", "question\nWhy?\n", "line 1: No column is headed prompt"),
        ("a.csv", "prompt,Prompt\na,b\n", "line 2: prompt is given twice"),
        ("a.csv", "prompt\n", "holds no prompts"),
        ("a.txt", "Say “café”.\n".encode() * 30 + b"caf\xe9 noir\n", "line 31: This is not UTF-8"),
        ("a.txt", b"fine\nA zero \0 is no text", "line 2: It holds a zero byte"),
        ("a.txt", "id,prompt\n1,fine\n2,Yes, no\n", "line 3: .*double quotes"),
        ("a.txt", '{"prompt": "a"\n{"prompt": "b"}', "line 1: .*not valid JSON"),
        ("a.txt", "é\n".encode() + b"\xe9", "line 2: This is not UTF-8"),
        ("a.txt", gzip.compress(CLEAN["rows.txt"].encode(), mtime=0), "gzip"),
    ],
    ids=lambda value: value[:20] if isinstance(value, str) else "bytes",
)
def test_a_broken_file_is_named_with_the_line_and_the_cause(read, name, content, message):
    with pytest.raises(InputError, match=f"{name}.*{message}"):
        read(name, content)


@pytest.mark.parametrize(("name", "rows"), [("a.csv", "csv\nprompt\nHi"), ("a.jsonl", '\n\n{"prompt": "Hi"}')])
def test_a_markdown_fence_around_the_file_is_no_row(tmp_path, name, rows):
    (tmp_path / name).write_text(f"```{rows}\n```\n")
    assert [(row.line, row.request) for row in read_prompts(tmp_path / name)] == [(3, {"prompt": "Hi"})]


@pytest.mark.parametrize(
    "text",
    [
        "£5 at 20°C",
        "👩‍🚀 !!! ### ≤≥∑∫",
        "\x1b[31mred\x1b[0m",
        "a ~{<:Ky2;S{~} b",
        '<meta charset="cp1252"> é',
        "GIF89a?",
        "1+1=",
        "👩\u200d👩\u200d👧\u200d👦",
        "a\u200b\u200b\ue000",
        "créé été",
    ],
)
def test_utf_8_is_never_taken_for_another_encoding(read, caplog, text):
    assert [row.request["prompt"] for row in read("a.txt", text)] == [text]
    assert not caplog.text


@pytest.mark.parametrize(
    "line",
    [
        "Почему небо голубое?".encode("cp1251"),
        "Translate 東京 please".encode("shift_jis"),
        "Translate 东京 please".encode("gbk"),
        "空はなぜ青いのですか".encode("shift_jis"),
        "하늘은 왜 파란가요".encode("cp949"),
        "למה השמיים כחולים".encode("cp1255"),
        "A naïve résumé, ".encode() + "a café noir".encode("cp1252"),
    ],
)
def test_another_script_or_a_mix_of_encodings_is_not_read_as_windows_1252(read, line):
    with pytest.raises(InputError, match="line 51: This is not UTF-8"):
        read("a.txt", b"Why is the sky blue?\n" * 50 + line)


REVIEWS = {
    "cp1251": ["Отличный чайник", "Сломался через неделю", "Доставка быстрая"],
    "cp1253": ["Πολύ καλό προϊόν", "Χάλασε σε μία εβδομάδα"],
    "gbk": ["这个水壶很好用", "一个星期就坏了"],
    "shift_jis": ["とても良い商品です", "一週間で壊れました"],
}


@pytest.mark.parametrize("repeats", [1, 500])
@pytest.mark.parametrize("encoding", REVIEWS)
def test_a_table_in_another_scripts_code_page_is_refused_until_its_encoding_is_named(read, encoding, repeats):
    prompts = REVIEWS[encoding] * repeats
    table = "".join(f"{cell};5\n" for cell in ["prompt", *prompts]).encode(encoding)
    with pytest.raises(InputError, match=r"line 2: .*--encoding"):
        read("a.csv", table)
    assert [row.request["prompt"] for row in read("a.csv", table, encoding)] == prompts


@pytest.mark.parametrize("repeats", [1, 500])
@pytest.mark.parametrize(
    "text", ["Wie groß ist Österreich?", "She didn\u2019t stay", "¿Qué día es?", "Почему?", "Müller"]
)
def test_utf_8_with_one_stray_byte_is_refused_with_its_line(read, text, repeats):
    with pytest.raises(InputError, match=f"line {repeats + 1}: This is not UTF-8"):
        read("a.txt", f"{text}\n".encode() * repeats + b"caf\xe9 noir\n")


@pytest.mark.parametrize("place", [0, 333, 777, 1000])
@pytest.mark.parametrize(
    "row",
    [
        "Сломался через неделю".encode("cp1251"),
        "这个水壶很好用".encode("gbk"),
        "Schön, she didn\u2019t".encode() + b" \xa35",
    ],
)
def test_one_foreign_or_damaged_row_among_many_is_refused_wherever_it_is(read, row, place):
    rows = [b"%d;The kettle works well and boils fast" % number for number in range(1000)]
    rows.insert(place, b"x;" + row)
    with pytest.raises(InputError, match=f"line {place + 2}: This is not UTF-8"):
        read("a.csv", b"\n".join([b"id;prompt", *rows]))


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16-le", "utf-16-be"])
@pytest.mark.parametrize(
    "lines",
    [
        ["Le fichier a été créé à Noël.", "Il a déjà été vérifié.", "Où est l'élève qui l'a rédigé?"],
        ["Bake at 180°C for 20 min.", "Add ½ cup of sugar.", "It cost £5, not 7 €.", "The café has 45 m²."],
    ],
    ids=["accents", "symbols"],
)
def test_a_text_that_is_dense_with_accents_or_symbols_is_read(read, lines, encoding):
    assert [row.request["prompt"] for row in read("a.txt", "\n".join(lines).encode(encoding))] == lines


@pytest.mark.parametrize("encoding", ["utf-16", "utf-32"])
@pytest.mark.parametrize("text", ["€+", "\ue000日", "²é¿²²한語한=²", "👩\u200d🚀?"])
def test_a_byte_order_mark_holds_however_odd_the_text_is(read, text, encoding):
    assert [row.request["prompt"] for row in read("a.txt", text.encode(encoding))] == [text]


def test_an_encoding_that_does_not_fit_is_refused_with_the_line(read):
    with pytest.raises(InputError, match="line 2: This is not ascii"):
        read("a.txt", "Hi\ncafé", "ascii")


def test_windows_1252_needs_no_common_word(read):
    assert [row.request["prompt"] for row in read("a.txt", "µm".encode("cp1252"))] == ["µm"]


@pytest.mark.parametrize(("text", "example"), [("A naïve résumé", "naïve"), ("£5 at 20°C", "£5"), ("Cut à la", "à")])
def test_windows_1252_is_read_with_a_warning_that_shows_the_result(read, caplog, text, example):
    rows = read("a.txt", b"plain\n" * 40_000 + text.encode("cp1252"))
    assert rows[-1].request["prompt"] == text
    assert f"read as Windows-1252: {example!r}" in caplog.text


@pytest.mark.parametrize(
    "lines",
    [
        ["Translate: quick, prompt, swift", "Why is the sky blue?"],
        ["Translate: quick, prompt, swift", "Translate: slow, late, tardy"],
        ["Translate: quick, prompt, swift"],
        ["quick, prompt, swift", "Why is the sky blue?"],
        ["Use each of these words; prompt; task", "Name three rivers."],
        ["Prompt, or late?", "Early, or on time?"],
        ['{"name": "Ada"} is this valid JSON?', "Why?"],
    ],
    ids=lambda lines: f"{lines[0][:12]}-{lines[-1][:12]}",
)
def test_a_text_whose_first_line_only_looks_like_a_header_or_json_has_a_prompt_on_each_line(read, lines):
    assert [row.request["prompt"] for row in read("a.txt", "\n".join(lines))] == lines


@pytest.mark.parametrize(
    "table",
    [
        "id, prompt, seed\n1, Hi",
        "prompt,Gold answer\nHi,Hello\n\n",
        "Unnamed: 0;prompt\n0;Hi",
        "id|prompt|Is it ok?\n1|Hi|y",
    ],
)
def test_a_table_in_a_text_file_is_still_a_table(read, table):
    assert [row.request["prompt"] for row in read("a.txt", table)] == ["Hi"]


SCHEMA = {"enum": ["yes", "no"]}


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({"max_completion_tokens": 5}, {"max_tokens": 5}),
        ({"max_new_tokens": 5.0, "max_tokens": 5}, {"max_tokens": 5}),
        ({"n_predict": -1}, {"max_tokens": None}),
        ({"max_tokens": -1, "top_k": -1}, {"max_tokens": None, "top_k": -1}),
        ({"repeat_penalty": 1.1, "stop_sequences": "7"}, {"repetition_penalty": 1.1, "stop": "7"}),
        ({"response_format": {"type": "text"}}, {}),
        ({"response_format": {"type": "json_object"}}, {"json_schema": {"type": "object"}}),
        ({"response_format": {"type": "json_schema", "json_schema": {"schema": SCHEMA}}}, {"json_schema": SCHEMA}),
        ({"guided_json": json.dumps(SCHEMA)}, {"json_schema": SCHEMA}),
        ({"structured_outputs": {"json": SCHEMA, "regex": None}}, {"structured_outputs": {"json": SCHEMA}}),
        ({"guided_choice": ["a", "b"], "grammar": ""}, {"structured_outputs": {"choice": ["a", "b"]}}),
        ({"regex": "12"}, {"structured_outputs": {"regex": "12"}}),
        ({"logprobs": True, "top_logprobs": 3}, {"logprobs": 3}),
        ({"logprobs": True}, {"logprobs": 0}),
        ({"logprobs": False, "tools": [], "best_of": 1}, {}),
        ({"prediction": {"type": "content", "content": "Yes"}}, {"prediction": "Yes"}),
    ],
)
def test_a_setting_under_another_apis_name_is_obeyed(read, caplog, fields, expected):
    [row] = read("a.jsonl", json.dumps({"prompt": "Hi"} | fields))
    assert row.params(SamplingParams()) == SamplingParams(**expected)
    assert not caplog.text


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"tools": [{"type": "function"}]}, "cannot set tools"),
        ({"grammar": "root ::= [a-z]", "regex": "a"}, "both grammar and regex"),
        ({"max_tokens": 4, "max_completion_tokens": 5}, "both max_tokens and max_completion_tokens"),
        ({"response_format": "json"}, "response_format must be"),
        ({"response_format": {"type": "json_object", "schema": SCHEMA}}, "response_format must be"),
        ({"structured_outputs": "a+"}, "structured_outputs must be"),
    ],
)
def test_a_setting_that_cannot_be_obeyed_is_refused_by_name(read, fields, message):
    [row] = read("a.jsonl", json.dumps({"prompt": "Hi"} | fields))
    with pytest.raises(InputError, match=message):
        row.params(SamplingParams())


def test_a_data_sets_column_that_a_server_would_refuse_is_skipped_with_a_warning(read, caplog):
    [row] = read("a.csv", "prompt,context,system,prompt_logprobs\nWhy?,A passage,Be brief,1")
    assert row.params(SamplingParams()) == SamplingParams(prompt_logprobs=1)
    assert "context is not used" in caplog.text
