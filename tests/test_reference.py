"""docs/reference is what the code gives today, and leaves nothing out."""

import dataclasses
import re
from pathlib import Path

import pytest
import typer

import forerun
from forerun.cli import app
from forerun.config import EngineConfig, SamplingParams, SpeculationConfig, StructuredOutputsParams
from forerun.server import limits
from tools.reference import FOLDER, TEMPLATES, pages

PACKAGE = Path(forerun.__file__).parent
SOURCE = "\n".join(path.read_text(encoding="utf-8") for path in sorted(PACKAGE.rglob("*.py")))


def page(name):
    return (FOLDER / name).read_text(encoding="utf-8")


def missing(names, text):
    return sorted(name for name in names if not re.search(rf"(?<![\w-]){re.escape(name)}(?![\w-])", text))


def test_no_page_is_stale():
    written = {path.name: page(path.name) for path in FOLDER.iterdir()}
    for name, text in pages().items():
        assert written.pop(name, "").splitlines() == text.splitlines(), f"{name} is stale. Run `make reference`."
    assert not written


def test_every_flag_is_under_its_command_or_among_the_shared_ones():
    sections = dict(re.findall(r"^## (.+)\n((?:(?!## ).*\n)+)", page("commands.md"), re.MULTILINE))
    for name, command in typer.main.get_command(app).commands.items():
        flags = [flag for each in command.params for flag in (*each.opts, *each.secondary_opts) if flag[0] == "-"]
        own = sections[f"forerun {name}"]
        shared = [sections[f"{group.title()} flags"] for group in ("sampling", "engine") if f"#{group}-flags" in own]
        assert not missing(flags, "".join([own, *shared])), name


@pytest.mark.parametrize("settings", [EngineConfig, SpeculationConfig, SamplingParams, StructuredOutputsParams])
def test_every_setting_is_listed(settings):
    names = {field.name for field in dataclasses.fields(settings)} - {"lora_path"}  # the server sets that one
    assert not missing(names, page("python.md"))


def test_every_variable_that_the_code_reads_is_listed():
    read = re.findall(r'environ(?:\.get\(|\[)"(\w+)"|"(\w+)" (?:not )?in os\.environ|"(FORERUN_\w+)"', SOURCE)
    names = {"".join(groups) for groups in read}
    assert "FORERUN_ISA" in names
    assert not missing(names, page("variables.md"))


def test_every_listed_variable_of_foreruns_own_is_read():
    assert not missing(set(re.findall(r"FORERUN_(?!TEST_)\w+", page("variables.md"))), SOURCE)


def test_every_metric_that_the_code_names_is_listed():
    names = re.findall(r'"((?:vllm|forerun):\w+)"', SOURCE)
    assert names
    assert not missing(names, page("metrics.md").replace("_total`", "`"))


def test_every_limit_of_the_servers_is_stated():
    template = (TEMPLATES / "limits.md.jinja").read_text(encoding="utf-8")
    assert not missing([f"server.{name}" for name in vars(limits) if name.isupper()], template)
