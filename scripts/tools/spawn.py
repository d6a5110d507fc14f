"""Runs one command as several local processes under `jax.distributed`, to try a cluster's script.

    scripts/run python scripts/tools/spawn.py -n 2 \\
        python scripts/launch.py configs/smollm2-135m-stages.yaml

Each line of output is marked with its process. The exit status is 1 if any process fails.
"""

import argparse
import os
import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

GRACE_SECONDS = 30  # for the others to end by themselves, once one has failed


def environments(count: int, devices: int) -> list[dict[str, str]]:
    """What tells each process its place. It gets `devices` GPUs, or as many CPU devices."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    return [
        {
            "JAX_COORDINATOR_ADDRESS": address,
            "JAX_NUM_PROCESSES": str(count),
            "JAX_PROCESS_ID": str(index),
            "JAX_NUM_CPU_DEVICES": str(devices),
            "JAX_LOCAL_DEVICE_IDS": ",".join(str(index * devices + i) for i in range(devices)),
        }
        for index in range(count)
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("-n", "--processes", type=int, default=2)
    parser.add_argument("--devices", type=int, default=1, help="for each process")
    parser.add_argument("command", nargs=argparse.REMAINDER)
    args = parser.parse_args()
    if not args.command or min(args.processes, args.devices) < 1:
        parser.error("give a command, and at least one process and one device")

    def show(index: int) -> None:
        for line in processes[index].stdout:
            sys.stdout.buffer.write(b"[%d] %s" % (index, line))
            sys.stdout.flush()

    pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    processes = []
    with ThreadPoolExecutor(args.processes) as threads:
        try:
            for own in environments(args.processes, args.devices):
                environment = os.environ | own | {"PYTHONUNBUFFERED": "1"}
                processes.append(subprocess.Popen(args.command, env=environment, **pipes))
                threads.submit(show, len(processes) - 1)
            # One that fails before it has joined would leave the others waiting for minutes.
            while any(p.poll() is None for p in processes) and not any(p.poll() for p in processes):
                time.sleep(0.1)
            for process in processes:
                process.wait(GRACE_SECONDS)
        except (OSError, subprocess.TimeoutExpired) as error:
            sys.exit(str(error))
        finally:
            for process in processes:
                process.kill()
    sys.exit(any(process.returncode for process in processes))


if __name__ == "__main__":
    main()
