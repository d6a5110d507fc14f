"""`jaxbatch`, on a device that hangs from when the file $HANG exists."""

import os
import time

from jaxbatch.engine import watchdog
from jaxbatch.frontends.cli import main
from jaxbatch.runtime.runtime import Runtime
from tests.quick import quick_programs

launch = Runtime.launch


def hanging_launch(*arguments, **options):
    if os.path.exists(os.environ["HANG"]):
        watchdog._clock += 3600
        time.sleep(1000)
    return launch(*arguments, **options)


Runtime.launch = hanging_launch
with quick_programs():
    main()
