"""A process can compile for only one kind of card, so each card gets a process of its own."""

import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

from tests.support.processes import ROOT


def compile_for_each(cards, module, tmp_path_factory):
    """By card: the reports that `python -m MODULE CARD FILE` writes, and what ptxas and XLA say."""

    def compile_for(card, folder):
        dumps = {"MOSAIC_GPU_DUMP_TO": str(folder), "MOSAIC_GPU_DUMP_PTXAS": "1"}
        done = subprocess.run(
            [sys.executable, "-m", module, card, folder / "reports.json"],
            cwd=ROOT,
            env=os.environ | dumps | {"JAX_PLATFORMS": "cpu"},
            capture_output=True,
            text=True,
        )
        assert done.returncode == 0, done.stderr[-4000:]
        logs = {path.name: path.read_text() for path in folder.glob("*.ptxas")}
        return json.loads((folder / "reports.json").read_text()), logs | {"XLA": done.stderr}

    with ThreadPoolExecutor(len(cards)) as threads:
        folders = [tmp_path_factory.mktemp(card) for card in cards]
        return dict(zip(cards, threads.map(compile_for, cards, folders)))


def without_fallbacks(compiled):
    """The same, if no kernel of ours has given way to XLA."""
    for _, logs in compiled.values():
        assert "falling back" not in logs["XLA"], logs["XLA"][-4000:]
    return compiled
