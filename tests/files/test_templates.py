from forerun.files.templates import PromptTemplate


def test_a_heading_may_hold_the_delimiter_and_an_empty_cell_is_reported(tmp_path, caplog):
    path = tmp_path / "survey.txt"
    path.write_text('Name\nid,Name,"What went well, and why?"\n7,Ann, The food \n7,Bo,\n')
    template = PromptTemplate.parse("{name}: {What went well, and why?}")
    rows = template.rows_of(template.read_entries(path))
    assert [(row.id, row.line, row.request["prompt"]) for row in rows] == [(1, 3, "Ann: The food"), (2, 4, "Bo: ")]
    assert "is empty in 1 of the rows, first in line 4" in caplog.text
