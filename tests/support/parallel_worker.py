"""`nibble worker`, with one more command: to run a function of tests/support/ranks.py."""

import importlib
import runpy
import sys
from pathlib import Path

if __name__ == "__main__":
    del sys.path[0]
    runpy.run_path(str(Path(__file__).parents[2] / "__init__.py"))
    from comfy_nibble import cli
    from comfy_nibble.parallel import settings

    def start_host(*args, start=settings.start_host):
        start(*args)
        importlib.import_module("comfy_nibble.tests.support.ranks").extend_worker()

    settings.start_host = start_host
    sys.exit(cli.main(["worker", *sys.argv[1:]]))
