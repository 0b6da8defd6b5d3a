"""`nibble worker`, with one more command: to run a function of tests/support/ranks.py."""

import importlib
import runpy
import sys
from pathlib import Path

if __name__ == "__main__":
    del sys.path[0]
    runpy.run_path(str(Path(__file__).parents[2] / "__init__.py"))
    from comfy_nibble import cli
    from comfy_nibble.ops.host import worker_process

    def start_host(*args, start=worker_process.start):
        start(*args)
        importlib.import_module("comfy_nibble.tests.support.ranks").extend_worker()

    worker_process.start = start_host
    sys.exit(cli.main(["worker", *sys.argv[1:]]))
