from tests.cli.conftest import forerun as forerun
