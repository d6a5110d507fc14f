"""Fuzzes the parsers of frames, batch files and tool calls with atheris, the `fuzz` extra.

    JAXBATCH_EXTRAS=dev,fuzz scripts/run python scripts/tools/fuzz.py --seconds 60
    JAXBATCH_EXTRAS=dev,fuzz scripts/run python scripts/tools/fuzz.py frames --replay FILE

An input that fails is printed and saved in the working folder, and the exit status is 1.
"""

import argparse
import re
import subprocess
import sys
import tempfile
from contextlib import ExitStack
from pathlib import Path

import atheris

sys.path.insert(0, str(Path(__file__).parents[2]))

with ExitStack() as stack:
    if "--inside" in sys.argv:
        stack.enter_context(atheris.instrument_imports(["jaxbatch"], enable_loader_override=False))
    from tests.support.fuzz_targets import TARGETS

HANG_SECONDS = 20  # for one input


def fuzz(name: str, folder: Path, args: argparse.Namespace) -> None:
    """libFuzzer ends the process."""
    target = TARGETS[name](folder)
    (corpus := folder / "corpus").mkdir()
    for index, sample in enumerate(target.samples):
        (corpus / str(index)).write_bytes(sample)
    words = ("".join(f"\\x{byte:02x}" for byte in word.encode()) for word in target.words)
    (folder / "words").write_text("".join(f'"{word}"\n' for word in words))
    options = {"max_total_time": args.seconds, "runs": args.runs, "seed": args.seed}
    options |= {"dict": folder / "words", "max_len": 4096, "timeout": HANG_SECONDS}
    options |= {"artifact_prefix": f"{name}-", "verbosity": 0, "print_final_stats": 1}
    flags = [f"-{key}={value}" for key, value in options.items()]
    inputs = ["-runs=1", args.replay] if args.replay else [str(corpus)]
    atheris.Setup([sys.argv[0], *flags, *inputs], target.check)
    atheris.Fuzz()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("target", nargs="?", choices=TARGETS, help="default: each in turn")
    parser.add_argument("--seconds", type=int, default=60, help="at most, for each target")
    parser.add_argument("--runs", type=int, default=-1, help="at most, for each target")
    parser.add_argument("--seed", type=int, default=0, help="0: a random one")
    parser.add_argument("--replay", help="a saved input, to run once")
    parser.add_argument("--inside", nargs=2, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.seconds < 1:
        parser.error("--seconds must be at least 1")
    if args.inside:
        fuzz(args.inside[0], Path(args.inside[1]), args)
    failed = []
    for name in [args.target] if args.target else TARGETS:
        with tempfile.TemporaryDirectory() as folder:
            command = [sys.executable, *sys.argv, "--inside", name, folder]
            done = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT)
        lines = done.stdout.decode(errors="replace").splitlines()
        shown = [line for line in lines if done.returncode or "executed_units" in line]
        print(*(f"{name}: {line}" for line in shown if "Instrumenting" not in line), sep="\n")
        for saved in re.findall(r"Test unit written to (.+)", "\n".join(lines)):
            print(f"{name}: the input is {Path(saved).read_bytes()!r}")
        failed += [name] * bool(done.returncode)
    sys.exit(f"failed: {', '.join(failed)}" if failed else 0)


if __name__ == "__main__":
    main()
