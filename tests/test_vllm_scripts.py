"""The scripts in `vllm_scripts` are written for vLLM. Each runs with only its imports changed."""

import re
import sys
from pathlib import Path

import pytest

SCRIPTS = sorted((Path(__file__).parent / "vllm_scripts").glob("*.py"))


@pytest.mark.filterwarnings("ignore:.*(has no effect|runs in bfloat16)")
@pytest.mark.parametrize("script", SCRIPTS, ids=lambda script: script.stem)
def test_a_script_runs_with_only_its_imports_changed(script, spelt_folder, monkeypatch):
    code = re.sub(r"(?m)^from vllm", "from jaxbatch", script.read_text())
    code = re.sub(r"(?m)^import vllm$", "import jaxbatch as vllm", code)
    monkeypatch.setattr(sys, "argv", [script.name, str(spelt_folder)])
    exec(compile(code, script, "exec"), {"__name__": "__main__"})
