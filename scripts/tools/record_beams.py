"""Records transformers' beam searches in `tests/records/beams.json`. See record_expected.py."""

import json
import sys
import tempfile
from pathlib import Path

import torch
import transformers
from transformers import AutoModelForCausalLM, AutoTokenizer

TESTS = Path(__file__).resolve().parents[2] / "tests"
sys.path.insert(0, str(TESTS / "support"))
import tiny_models  # noqa: E402

QUESTIONS = ["What is the capital of France?", "Name a fruit.", "Write a haiku about rain."]


def search(model, prompt: list[int], width: int, max_tokens: int, penalty: float) -> dict:
    eos = model.generation_config.eos_token_id
    found = model.generate(
        torch.tensor([prompt]),
        num_beams=width,
        num_return_sequences=width,
        max_new_tokens=max_tokens,
        length_penalty=penalty,
        do_sample=False,
        return_dict_in_generate=True,
        output_scores=True,
    )
    beams = []
    for row in found.sequences[:, len(prompt) :].tolist():
        ends = [i for i, token in enumerate(row) if token in (eos if type(eos) is list else [eos])]
        beams.append(row[: ends[0] + 1] if ends else row)
    params = {"beam_width": width, "max_tokens": max_tokens, "length_penalty": penalty}
    scores = [round(score, 5) for score in found.sequences_scores.tolist()]
    return {"prompt": prompt, "params": params, "beams": beams, "scores": scores}


def main() -> None:
    tokenizer = AutoTokenizer.from_pretrained(tiny_models.SMOL)
    chats = [[{"role": "user", "content": question}] for question in QUESTIONS]
    prompts = tokenizer.apply_chat_template(chats, add_generation_prompt=True, return_dict=False)
    model = AutoModelForCausalLM.from_pretrained(tiny_models.SMOL, dtype=torch.float32)
    shapes = [(4, 24, 1.0), (2, 40, 0.0), (6, 16, 2.0)]
    cases = {"smollm2": [search(model, p, *shape) for p in prompts for shape in shapes]}
    with tempfile.TemporaryDirectory() as folder:
        tiny_models.write_model(folder, "qwen2", **tiny_models.DEEP, **tiny_models.MANY_EOS)
        model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
        prompts = [tiny_models.random_prompt(length) for length in (1, 4, 9, 30)]
        shapes = [(3, 16, 1.0), (4, 12, 0.5), (2, 20, -1.0)]
        cases["tiny"] = [search(model, p, *shape) for p in prompts for shape in shapes]
    versions = {"transformers": transformers.__version__, "torch": torch.__version__}
    text = json.dumps(versions | cases, separators=(",", ":"))
    (TESTS / "records" / "beams.json").write_text(text + "\n")


if __name__ == "__main__":
    main()
