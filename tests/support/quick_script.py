"""Runs a script as Python would, but its engines get one loop of attention and one bucket.

    python -m tests.support.quick_script [--every-bucket] SCRIPT [ARGUMENT...]

`--every-bucket` is for a script whose largest bucket would take longer to run than to compile more.
"""

import runpy
import sys
from pathlib import Path

from tests.support.quick import quick_programs, tune_process

QUICKLY = ("-m", "tests.support.quick_script")

if __name__ == "__main__":
    every_bucket = sys.argv[1] == "--every-bucket"
    del sys.argv[: 1 + every_bucket]
    sys.path.insert(0, str(Path(sys.argv[0]).resolve().parent))
    tune_process()
    with quick_programs(one_bucket=not every_bucket):
        runpy.run_path(sys.argv[0], run_name="__main__")
