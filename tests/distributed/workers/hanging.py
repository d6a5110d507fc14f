"""`jaxbatch`, on a device that hangs from when the file $HANG exists."""

import os
import time

from jaxbatch.distributed import watchdog
from jaxbatch.entrypoints.cli import main
from jaxbatch.runner.model_runner import ModelRunner
from tests.support.quick import quick_programs

launch = ModelRunner.execute


def hanging_launch(*arguments, **options):
    if os.path.exists(os.environ["HANG"]):
        watchdog._clock += 3600
        time.sleep(1000)
    return launch(*arguments, **options)


ModelRunner.execute = hanging_launch
with quick_programs():
    main()
