import importlib
import os
import runpy
import subprocess
import sys
from importlib.machinery import ExtensionFileLoader
from pathlib import Path

import pytest

SCRIPT = Path(__file__).parents[1] / "csrc/python/compile_modules.py"


@pytest.mark.skipif(os.environ.get("FORERUN_COMPILE") != "1", reason="an editable install compiles nothing")
def test_the_listed_modules_are_compiled():
    names = runpy.run_path(str(SCRIPT))["MODULES"]
    modules = [importlib.import_module(f"forerun.{name.replace('/', '.')}") for name in names]
    assert [module for module in modules if not isinstance(module.__loader__, ExtensionFileLoader)] == []


def test_a_failure_of_mypyc_leaves_nothing_to_install_and_does_not_fail_the_build(tmp_path):
    output = tmp_path / "compiled"
    ended = subprocess.run([sys.executable, SCRIPT, tmp_path, output], capture_output=True, text=True, check=True)
    assert "mypyc failed" in ended.stderr
    assert list(output.iterdir()) == []
