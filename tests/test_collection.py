import gc
import subprocess
import sys

from forerun.collection import no_collection


def test_the_collector_returns_when_the_last_pause_ends_and_only_if_it_was_on():
    first, second = no_collection(), no_collection()
    first.__enter__(), second.__enter__(), first.__exit__(None, None, None)
    assert not gc.isenabled()
    second.__exit__(None, None, None)
    assert gc.isenabled()
    gc.disable()
    with no_collection():
        pass
    stayed_off = not gc.isenabled()
    gc.enable()
    assert stayed_off


def test_the_steps_of_two_engines_cannot_hold_it_off_in_turns():
    first = no_collection(alone=True)
    first.__enter__()
    with no_collection(alone=True):
        first.__exit__(None, None, None)
        assert gc.isenabled()


def test_a_child_that_is_forked_in_a_pause_collects():
    script = """
import gc, os
from forerun.collection import no_collection
with no_collection():
    if not os.fork():
        os._exit(7 if gc.isenabled() else 0)
raise SystemExit(os.waitstatus_to_exitcode(os.wait()[1]))
"""
    assert subprocess.run([sys.executable, "-c", script], check=False).returncode == 7
