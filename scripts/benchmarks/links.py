"""A pipeline over one link of several rates: two processes of one core, SmolLM2-135M in bfloat16.

    scripts/run python scripts/benchmarks/links.py --plot docs/links.png

As root, the processes are in two network namespaces, with `tbf` on the veth between them.
Otherwise the link passes through a relay on loopback, which shares their cores.
"""

import argparse
import os
import random
import secrets
import shutil
import statistics
import subprocess
from contextlib import ExitStack

import pinned

from jaxbatch.entrypoints import bench
from jaxbatch.loader.folder import ModelFolder
from scripts.tools.relay import Relay

SERIAL, RAW, AUTO = "one batch at a time, raw", "micro-batches, raw", "micro-batches, auto"
ENGINES = {
    SERIAL: {"compression": "off", "num_micro_batches": 1},
    RAW: {"compression": "off"},
    AUTO: {"compression": "auto"},
}
SEQUENCES, PROMPT, OUTPUT = 384, 8, 20


class Namespaces:
    """The engines' and the workers', with nothing in them but the veth."""

    worker_host = "10.213.0.2"

    def __init__(self, stack: ExitStack) -> None:
        self._names = names = [f"jaxbatch-{os.getpid()}-{side}" for side in "ab"]
        self.prefixes = [["ip", "netns", "exec", name] for name in names]
        for name in names:
            _run(f"ip netns add {name}")
            stack.callback(_run, f"ip netns delete {name}")
        _run(f"ip link add wire netns {names[0]} type veth peer name wire netns {names[1]}")
        for number, name in enumerate(names, 1):
            _run(f"ip -n {name} address add 10.213.0.{number}/30 dev wire")
            _run(f"ip -n {name} link set wire up")

    def route(self, address: str) -> str:
        return address

    def limit(self, rate: float | None) -> None:
        shaper = f"tbf rate {rate:.0f}bps burst 3kb latency 2s" if rate else "pfifo limit 10000"
        for name in self._names:
            _run(f"tc -n {name} qdisc replace dev wire root {shaper}")


class Relays:
    worker_host, prefixes = "127.0.0.1", ((), ())

    def __init__(self, stack: ExitStack) -> None:
        self._stack, self._relays = stack, []

    def route(self, address: str) -> str:
        self._relays.append(self._stack.enter_context(Relay(address)))
        return self._relays[-1].address

    def limit(self, rate: float | None) -> None:
        for relay in self._relays:
            relay.rate = rate


def _run(command: str) -> None:
    subprocess.run(command.split(), check=True)


def measure(shares: list[float], repeats: int, use_relay: bool) -> dict[float, dict[str, float]]:
    """Tokens a second, by the link's rate in bytes a second and by engine."""
    rng, folder = random.Random(0), ModelFolder.open(pinned.MODEL)
    ids = range(100, pinned.VOCAB_SIZE)
    workload = [(rng.choices(ids, k=PROMPT), OUTPUT) for _ in range(SEQUENCES)]
    model = str(folder.weight_files()[0].parent)  # the namespaces have no way to the hub
    os.environ["JAXBATCH_LINK_SECRET"] = secrets.token_hex()
    with ExitStack() as stack:
        network, engines = (Relays if use_relay else Namespaces)(stack), {}
        for name, options in ENGINES.items():
            command = [
                "-m",
                "jaxbatch",
                "worker",
                "--model",
                model,
                "--listen",
                f"{network.worker_host}:0",
            ]
            worker = pinned.start(stack, 1, command, prefix=network.prefixes[1])
            address = network.route(pinned.answer(worker, "listening on "))
            shared = {
                "model": model,
                "dtype": "bfloat16",
                "max_num_seqs": SEQUENCES,
                "num_pages": SEQUENCES * 2,
            }
            options = shared | options | {"workers": [address]}
            engines[name] = pinned.Engine(stack, options, prefix=network.prefixes[0])

        # One batch at a time on a free link is the two stages' compute, end to end.
        runs = [engines[SERIAL].time(workload) for _ in range(repeats)]
        compute = statistics.median(run["seconds"] for run in runs) / 2
        matched = runs[0]["link_raw_bytes"] / compute
        print(f"a raw transfer takes as long as a stage's compute at {matched / 1e6:.2f} MB/s")
        table = {}
        for share in shares:
            network.limit(None if share == float("inf") else share * matched)
            rounds = [
                [engine.time(workload) for engine in engines.values()] for _ in range(repeats)
            ]
            table[share * matched] = rates = {}
            for name, runs in zip(engines, zip(*rounds)):
                each = [bench.output_tokens(workload) / run["seconds"] for run in runs]
                rates[name], last = statistics.median(each), runs[-1]
                print(
                    f"{share:5g} x  {name:26}{rates[name]:6.1f} tokens/s "
                    f"({min(each):.1f}-{max(each):.1f}), {last['micro_batches']} in flight, "
                    f"{last['link_wire_bytes'] / last['link_raw_bytes']:.3f} of the bytes"
                )
            gains = rates[AUTO] / rates[SERIAL], rates[AUTO] / rates[RAW]
            print(
                "{:5g} x  auto is {:.2f}x one batch at a time, and {:.2f}x raw".format(
                    share, *gains
                ),
                flush=True,
            )
    return table


def plot(table: dict[float, dict[str, float]], path: str) -> None:
    from matplotlib.figure import Figure

    axes = (figure := Figure((6.4, 3.6), layout="constrained")).subplots()
    labels = [f"{rate / 1e6:.2g}" if rate < float("inf") else "unlimited" for rate in table]
    for name in reversed(ENGINES):
        axes.plot(labels, [rates[name] for rates in table.values()], "o-", label=name)
    axes.set(xlabel="rate of the link, MB/s", ylabel="output tokens a second", ylim=(0, None))
    axes.legend(frameon=False)
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(path, dpi=110)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--shares",
        nargs="+",
        type=float,
        default=[0.25, 0.5, 1, float("inf")],
        help="of the rate at which a raw transfer takes as long as a stage's compute",
    )
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--relay", action="store_true", help="even as root")
    parser.add_argument("--plot", help="a PNG file")
    args = parser.parse_args()
    use_relay = args.relay or os.geteuid() != 0 or not shutil.which("tc")
    table = measure(args.shares, args.repeats, use_relay)
    if args.plot:
        plot(table, args.plot)


if __name__ == "__main__":
    main()
