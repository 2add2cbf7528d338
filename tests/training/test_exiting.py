"""Learning in a program whose main thread has ended."""

import subprocess
import sys

import pytest

PROGRAM = """
import threading
from forerun.training.pausing import ServingPauser

def outlive_the_main_thread():
    threading.main_thread().join()
    print(ServingPauser(lambda seconds=0.0: None).during(lambda: "saved"))

threading.Thread(target=outlive_the_main_thread).start()
"""


@pytest.mark.slow
def test_work_between_pauses_is_done_although_python_takes_no_more_futures():
    done = subprocess.run([sys.executable, "-c", PROGRAM], capture_output=True, text=True, timeout=120)
    assert done.stdout == "saved\n", done.stderr
