import io
import json
import os
import signal
import subprocess
import sys

import pytest

from jaxbatch import LLM, InputError, SamplingParams
from jaxbatch.engine.input.tokenizer import Tokenizer
from jaxbatch.entrypoints.cli import main
from tests.support.fake_runner import fake_runners
from tests.support.tiny_models import SMOL

SMALL = ["--max-num-batched-tokens", 8, "--max-num-seqs", 8, "--page-size", 4, "--num-pages", 256]


@pytest.fixture
def jaxbatch(monkeypatch, capsys):
    def call(*arguments, stdin=b""):
        monkeypatch.setattr(sys, "argv", ["jaxbatch", *map(str, arguments)])
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(stdin)))
        with pytest.raises(SystemExit) as exit:
            main()
        return exit.value.code, *capsys.readouterr()

    return call


def test_generate_answers_through_the_chat_template(jaxbatch, spelt_folder, make_fake):
    (result,) = make_fake(skip_tokenizer_init=False).chat(
        [{"role": "user", "content": "Hi"}], SamplingParams(temperature=0), use_tqdm=False
    )
    with fake_runners():
        flags = "--model", spelt_folder, "--temperature", 0, "--max-tokens", 16
        code, out, _ = jaxbatch("generate", *flags, "Hi")
    assert (code, out) == (0, f"{result.outputs[0].text}\n")


def test_generate_reads_lines_and_prints_json(jaxbatch, spelt_folder):
    flags = ["--no-chat", "--json", "--max-tokens", 2, "--logit-bias", '{"100": 100}', "--n", 2]
    stdin = "\ufeff[bold]é\r\n\r\na\u2028b".encode()
    code, out, _ = jaxbatch("generate", "--model", spelt_folder, *SMALL, *flags, stdin=stdin)
    rows = [json.loads(line) for line in out.splitlines()]
    assert (code, [row["prompt"] for row in rows]) == (0, ["[bold]é", "a\u2028b"])
    assert [output["token_ids"] for output in rows[0]["outputs"]] == [[100, 100]] * 2


def test_bench_takes_a_config_file_and_flags_override_it(jaxbatch, tiny_folder, tmp_path):
    config = tmp_path / "config.yaml"
    config.write_text(f"model: {tiny_folder('llama')}\nskip_tokenizer_init: true\nmax_model_len: 9")
    flags = ["--max-model-len", 128, "--max-num-seqs", 1, "--max-num-batched-tokens", 2]
    flags += ["--speculative-config", '{"method": "ngram"}']
    code, out, _ = jaxbatch("bench", "--config", config, "--workload", "single", *flags)
    report = json.loads(out)
    assert code == 0
    assert report["tokens_per_second"] == 64 / sorted(report["seconds"])[1]


@pytest.mark.parametrize(
    ("arguments", "reason"),
    [
        (["hi"], "--model"),
        (["--model", SMOL], "no prompt"),
        (["--model", SMOL, "--top-p", "nan", "hi"], "top_p=nan"),
        (["--model", SMOL, "--hf-overrides", "{", "hi"], "--hf-overrides must be JSON"),
        (["--config", "nowhere.yaml", "hi"], "nowhere.yaml"),
        (["--model", SMOL, "--colour", "hi"], "No such option"),
    ],
)
def test_a_mistake_is_a_message_and_status_2(jaxbatch, arguments, reason):
    code, out, err = jaxbatch("generate", *arguments)
    assert (code, out) == (2, "")
    assert reason in err


@pytest.fixture
def convert(jaxbatch, monkeypatch):
    monkeypatch.setenv("JAX_PLATFORMS", "")  # the command sets it, and the fixture puts it back
    return lambda *arguments: jaxbatch("convert", *arguments)


def test_convert_keeps_the_tokenizer_and_ignores_the_mesh(convert, tmp_path):
    config, output = tmp_path / "config.yaml", tmp_path / "new/output"
    config.write_text(f"model: {SMOL}\nload_format: dummy\ntensor_parallel_size: 8\ndevices: [99]")
    small = json.dumps({"num_hidden_layers": 1, "hidden_size": 18, "head_dim": 2})
    assert convert("--config", config, "--hf-overrides", small, "-o", output)[:2] == (0, "")
    text, _ = Tokenizer(output, 99).encode_chat([{"role": "user", "content": "hi"}])
    assert "<|im_start|>user\nhi<|im_end|>" in text
    assert json.loads((output / "config.json").read_text())["hidden_size"] == 18


@pytest.mark.parametrize(
    ("line", "reason"),
    [
        ("", "no tokenizer"),
        ("tensor_paralel_size: 2", "did you mean 'tensor_parallel_size'"),
        ("hf_overrides: {_made: 2020-01-01}", "cannot be stored"),
    ],
)
def test_a_mistake_in_convert_writes_nothing(convert, tiny_folder, tmp_path, line, reason):
    (config := tmp_path / "config.yaml").write_text(f"model: {tiny_folder('llama')}\n{line}")
    code, _, err = convert("--config", config, "--output", tmp_path / "output")
    assert (code, os.listdir(tmp_path)) == (2, ["config.yaml"])
    assert reason in err


def test_convert_needs_no_device_and_survives_a_kill(convert, tiny_folder, tmp_path):
    flags = ["--model", tiny_folder("llama"), "--skip-tokenizer-init", "-o", tmp_path / "output"]
    script = (
        "import os; from jaxbatch.entrypoints.cli import main;"
        "os.fsync = lambda file: os.kill(os.getpid(), 9); main()"
    )
    environment = os.environ | {"JAX_PLATFORMS": "absent"}
    process = subprocess.run([sys.executable, "-c", script, "convert", *flags], env=environment)
    assert process.returncode == -signal.SIGKILL
    (partial,) = (path for path in tmp_path.iterdir() if path.is_dir())
    assert (partial / "jaxbatch.json").exists()
    with pytest.raises(InputError, match="unfinished conversion"):
        LLM(partial)
    assert convert(*flags)[0] == 0
    assert os.listdir(tmp_path) == ["output"]
