"""The manual's Python runs, its `forerun` commands parse, and its links lead somewhere.

The Python blocks of a page run in order in one namespace, with a tiny model in place of each hub model and a server of
the test's own in place of port 8000. There are two exceptions:

- A block that imports one of `OTHER_CLIENTS` is only compiled, since the project does not install them.
- On a page that imports nothing, the blocks are lists of `LLM(model, ...)` calls, which may need several devices.
  Their arguments are checked, and nothing is loaded.
"""

import ast
import re
import shlex
from itertools import dropwhile, groupby
from pathlib import Path

import pytest
import typer

from forerun.checkpoints.source import Source
from forerun.cli import app
from forerun.compat.vllm import engine_config
from forerun.config import EngineConfig
from forerun.engine import Engine
from tests.server.scripted import serving
from tests.tiny import write_tiny_model

ROOT = Path(__file__).parents[1]
PAGES = {
    path.relative_to(ROOT).as_posix(): path.read_text(encoding="utf-8")
    for path in [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]
}
OTHER_CLIENTS = {"langchain_openai", "litellm", "agents", "pydantic_ai"}
SERVER_URL, SERVED_NAME = "http://127.0.0.1:8000", "smol"
FENCED = re.compile(r"^```(\w*)\n(.*?)^```$", re.MULTILINE | re.DOTALL)


def blocks(page, language):
    return [code for name, code in FENCED.findall(PAGES[page]) if name == language]


def imports(code):
    nodes = list(ast.walk(ast.parse(code)))
    modules = [node.module for node in nodes if isinstance(node, ast.ImportFrom)]
    modules += [alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names]
    return {module.partition(".")[0] for module in modules}


def commands(page):
    """The arguments of each `forerun` that starts a line or follows a pipe or the like."""
    for script in blocks(page, "sh"):
        for line in script.replace("\\\n", " ").splitlines():
            words = shlex.shlex(line, posix=True, punctuation_chars=True)
            words.whitespace_split = True
            for _, part in groupby(words, key=lambda word: word in ("|", "&&", "||", ";", "&", ">", ">>", "<")):
                command = list(dropwhile(re.compile(r"\w+=").match, part))
                if command[:1] == ["forerun"]:
                    yield command[1:]


def anchors(text):
    """As GitHub makes them from headings."""
    headings = re.findall(r"^#+ (.+)", FENCED.sub("", text), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """Its tokens are mostly bytes, so the examples' prompts need a longer context than the usual tiny model's."""
    return str(write_tiny_model(tmp_path_factory.mktemp("example"), max_position_embeddings=4096))


@pytest.fixture(scope="module")
def server_url(model):
    engine = Engine(EngineConfig(model=model, max_model_len=256))
    with serving(engine, SERVED_NAME) as server:
        yield f"http://127.0.0.1:{server.port}"


@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page, "python")])
def test_python_examples_run(page, model, server_url, monkeypatch, tmp_path):
    find = Source.find
    monkeypatch.setattr(Source, "find", lambda *_, **__: find(model))
    monkeypatch.chdir(tmp_path)
    examples, names = blocks(page, "python"), {}
    if not any(map(imports, examples)):
        names = {"model": model, "drafter": model}
        names["LLM"] = lambda model, **arguments: engine_config(model=model, **arguments)
    for number, example in enumerate(examples, 1):
        code = compile(example.replace(SERVER_URL, server_url), f"{page}, Python block {number}", "exec")
        if not imports(example) & OTHER_CLIENTS:
            assert "://" not in example.replace(SERVER_URL, ""), f"An example may call only {SERVER_URL}."
            exec(code, names)


@pytest.mark.parametrize("page", [page for page in PAGES if any(commands(page))])
def test_forerun_commands_parse(page):
    known = typer.main.get_command(app).commands
    for name, *arguments in commands(page):
        known[name].make_context(name, arguments)


@pytest.mark.parametrize("page", PAGES)
def test_relative_links_and_their_anchors_resolve(page):
    broken = []
    for link in re.findall(r"\]\((?!\w+:)([^)\s]+)\)", FENCED.sub("", PAGES[page])):
        path, _, anchor = link.partition("#")
        target = (ROOT / page).parent / path if path else ROOT / page
        if not target.exists() or (anchor and anchor not in anchors(target.read_text(encoding="utf-8"))):
            broken.append(link)
    assert not broken
