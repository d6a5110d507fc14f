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
        watchdog.time = Hurried
        time.sleep(1000)
    return launch(*arguments, **options)


class Hurried:
    """The watchdog's clock, an hour ahead."""

    sleep = time.sleep

    def monotonic():
        return time.monotonic() + 3600


Runtime.launch = hanging_launch
with quick_programs():
    main()
