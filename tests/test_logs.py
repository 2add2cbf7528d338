import subprocess
import sys

SCRIPT = """
import logging
from forerun.logs import show_notices
show_notices()
show_notices()
logging.getLogger("forerun.worker").info("first")
logging.basicConfig(format="theirs: %(message)s")
logging.getLogger("forerun.worker").warning("second")
"""


def test_notices_show_once_until_the_application_configures_logging():
    run = subprocess.run([sys.executable, "-c", SCRIPT], capture_output=True, text=True, check=True)
    assert run.stderr.splitlines() == ["forerun: first", "theirs: second"]
