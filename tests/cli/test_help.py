import re
import shlex

import pytest
import typer

from forerun.cli import app

COMMANDS = typer.main.get_command(app).commands


def test_flags_are_grouped_by_subject(forerun):
    sections = dict(re.findall(r"^(\w[\w ]*):\n((?: .*\n)+)", forerun("chat", "--help").out, re.MULTILINE))
    headings = {
        "--url": "Options",
        "--temperature": "Sampling",
        "--regex": "Structured output",
        "--quantization": "Model",
        "--num-speculative-tokens": "Speculation",
        "--learn-dir": "Learning",
        "--threads": "Hardware and memory",
    }
    assert {
        flag: name for flag in headings for name, text in sections.items() if f"\n  {flag} " in f"\n{text}"
    } == headings


@pytest.mark.parametrize("name", COMMANDS)
def test_a_commands_help_has_an_example_that_parses(forerun, name):
    examples = re.findall(rf"^  forerun {name}\b(.*)", forerun(name, "--help").out, re.MULTILINE)
    assert examples
    for example in examples:
        COMMANDS[name].make_context(name, shlex.split(example))
