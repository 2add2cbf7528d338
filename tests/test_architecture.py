"""Rules for the source that import-linter's contracts cannot state."""

import ast
import re
from graphlib import CycleError, TopologicalSorter
from pathlib import Path

import grimp
import pytest

import forerun

PACKAGE = Path(forerun.__file__).parent
KNOW_DEVICES = ("ops/", "parallel/")
READS_STORED_NAMES = "bench/report.py"  # a report names the device that it ran on, which may be another machine's

_KIND = r"'(cpu|cuda|mps|xpu)(:\d+)?'"
_ASKING = re.compile(
    r"(.*\.)?device\.type|.*\.is_(cpu|cuda|mps|xpu)|torch\.(cpu|cuda|mps|xpu|accelerator|backends|version\.cuda)"
)
_BACK_ENDS = re.compile(r"\b((Cpu|Cuda|Reference)Ops|(Host|Cuda)Platform)\b")


def device_tests(source):
    """Each expression that reads the kind of a device, compares with one, or calls one kind's part of PyTorch."""
    for node in ast.walk(ast.parse(source)):
        match node:
            case ast.Attribute():
                asks = _ASKING.fullmatch(ast.unparse(node))
            case ast.Compare() | ast.MatchValue() | ast.Call(func=ast.Attribute(attr="startswith")):
                asks = re.search(rf"{_KIND}|\bHOST\b|ops\.name\b", ast.unparse(node))
            case ast.Call(func=ast.Name(id="isinstance")):
                asks = _BACK_ENDS.search(ast.unparse(node))
            case _:
                continue
        if asks:
            yield f"{node.lineno}: {ast.unparse(node)}"


def cycle_in(graph, root):
    """Imports under TYPE_CHECKING and inside functions count. `from package import _compiled_module` does not."""

    def is_of_a_compiled_module(importer, imported):
        stubs = [stub.stem for stub in root.joinpath(*imported.split(".")).glob("_*.pyi")]
        lines = (each["line_contents"] for each in graph.get_import_details(importer=importer, imported=imported))
        return all(line.partition(" import ")[2].partition(" as ")[0] in stubs for line in lines)

    imports = {
        module: [
            each
            for each in graph.find_modules_directly_imported_by(module)
            if not is_of_a_compiled_module(module, each)
        ]
        for module in graph.modules
    }
    try:
        TopologicalSorter(imports).prepare()
    except CycleError as error:
        return error.args[1]
    return None


def test_only_ops_and_parallel_ask_what_kind_of_device_they_have():
    sources = {path.relative_to(PACKAGE).as_posix(): path for path in PACKAGE.rglob("*.py")}
    others = [name for name in sources if not name.startswith((*KNOW_DEVICES, READS_STORED_NAMES))]
    assert "worker/worker.py" in others
    assert [f"{name}:{found}" for name in others for found in device_tests(sources[name].read_text())] == []


@pytest.mark.parametrize(
    "source",
    [
        "kind = model.ops.device.type",
        "x.is_cuda",
        "torch.cuda.empty_cache()",
        'info.backend != "cuda"',
        'device in ("cpu", "mps")',
        'name.startswith("cuda")',
        "device == HOST",
        "isinstance(ops, CudaOps)",
        'match name:\n case "cpu": pass',
    ],
)
def test_each_way_of_asking_for_the_kind_of_device_is_noticed(source):
    assert list(device_tests(source))


def test_no_modules_import_each_other():
    assert cycle_in(grimp.build_graph("forerun", cache_dir=None), PACKAGE.parent) is None


def test_a_cycle_under_type_checking_is_noticed(tmp_path, monkeypatch):
    (tmp_path / "cyclic").mkdir()
    (tmp_path / "cyclic/__init__.py").write_text("from cyclic.part import x")
    (tmp_path / "cyclic/part.py").write_text("import typing\nif typing.TYPE_CHECKING:\n    from cyclic import y")
    monkeypatch.syspath_prepend(tmp_path)
    assert set(cycle_in(grimp.build_graph("cyclic", cache_dir=None), tmp_path)) == {"cyclic", "cyclic.part"}
