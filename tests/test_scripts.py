import json
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent


def python(*arguments):
    return subprocess.check_output([sys.executable, *arguments], cwd=ROOT, text=True)


@pytest.mark.optimised
def test_the_launch_script_answers_from_a_shipped_config():
    out = python("scripts/launch.py", "configs/smollm2-135m.yaml", "What is the capital of France?")
    assert "Paris" in out


@pytest.mark.optimised
def test_the_same_script_answers_in_two_local_processes_that_share_the_model():
    launch = [
        "scripts/launch.py",
        "configs/smollm2-135m-stages.yaml",
        "What is the capital of France?",
    ]
    out = python("scripts/tools/spawn.py", "-n", "2", sys.executable, *launch)
    assert sorted(re.findall(r"^\[(\d)\] .*Paris", out, re.MULTILINE)) == ["0", "1"]


@pytest.mark.optimised
def test_the_readme_example_runs():
    (example,) = re.findall(r"```python\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL)
    assert "Paris" in python("-c", example)


def test_the_gpu_check_reports_and_saves_every_figure(tmp_path):
    out = python(
        "scripts/benchmarks/gpu_check.py", "--tiny", "--output", saved := tmp_path / "saved.jsonl"
    )
    for figure in [
        r"attention, portable, .*: error 0\.0",
        r"top-k and top-p: 0 tokens differ",
        r"the top kernels of .*\n *[\d.]+% +\d+ x",
        r"stray from float32.s by 0\.00\d+ in decoding",
        r"an MLP for 8 rows: cuBLAS .* Fastest: ",
        r"on 2 cards: two halves [\d,]+ us, whole [\d,]+ us",
        r"== summary\n2 x \(4 in, 32 out\): [\d,]+ tokens/s",
    ]:
        assert re.search(figure, out), figure
    records = list(map(json.loads, saved.read_text().splitlines()))
    assert len({record["part"] for record in records}) == 9
    assert all(record["text"] in out and "out of time" not in record["text"] for record in records)


def test_without_a_suitable_python_the_run_script_says_how_to_get_one(tmp_path):
    script = tmp_path / "scripts" / "run"
    script.parent.mkdir()
    shutil.copy(ROOT / "scripts" / "run", script)
    (tmp_path / "dirname").symlink_to(shutil.which("dirname"))
    environment = {"PATH": str(tmp_path), "HOME": str(tmp_path)}
    command = [shutil.which("bash"), script, "pytest"]
    result = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert result.returncode == 1
    assert "uv python install 3.12" in result.stderr
