"""Records what transformers computes, in `tests/records/`, for the tests to compare against.

It needs PyTorch and not jaxbatch, so it runs in the peers' environment:

    scripts/benchmarks/setup_peers
    .venv-peers/transformers/bin/python scripts/tools/record_expected.py [NAME ...]
"""

import json
import sys
import tempfile
from pathlib import Path

import torch
import transformers
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText, AutoTokenizer

TESTS = Path(__file__).resolve().parents[2] / "tests"
sys.path.insert(0, str(TESTS / "support"))
import tiny_glm  # noqa: E402
import tiny_models  # noqa: E402

NEW_TOKENS = 32
QUESTIONS = [
    "What is the capital of France?",
    "Write a Python function that reverses a string.",
    "Translate 'good morning' into Japanese, and add an emoji 🌅.",
    "Summarise this. " + "The tide rose over the marsh, and the herons moved inland to feed. " * 18,
]


def logprobs_of(model, tokens: list[int]) -> list[float]:
    """Of each token but the first, given those before it."""
    ids = torch.tensor([tokens])
    logprobs = model(ids).logits[0, :-1].float().log_softmax(-1)
    return [round(x, 6) for x in logprobs.gather(1, ids[0, 1:, None])[:, 0].tolist()]


@torch.inference_mode()
def record(name: str, source: str | Path, prompts: list[list[int]], **extra: object) -> None:
    auto = AutoModelForImageTextToText if name.startswith("glm5_next") else AutoModelForCausalLM
    wide = auto.from_pretrained(source, dtype=torch.float32).eval()
    narrow = auto.from_pretrained(source, dtype=torch.bfloat16).eval()
    cases = []
    for prompt in prompts:
        tokens = list(prompt)
        for _ in range(NEW_TOKENS):  # greedy, past EOS, with no cache
            tokens.append(int(wide(torch.tensor([tokens])).logits[0, -1].argmax()))
        cases.append(
            {
                "prompt": prompt,
                "greedy": tokens[len(prompt) :],
                "logprobs": logprobs_of(wide, tokens),
                "bfloat16_logprobs": logprobs_of(narrow, tokens),
            }
        )
    versions = {"transformers": transformers.__version__, "torch": torch.__version__}
    text = json.dumps({**versions, **extra, "cases": cases}, separators=(",", ":"))
    (TESTS / "records" / f"{name}.json").write_text(text + "\n")


def main() -> None:
    names = sys.argv[1:] or [*tiny_models.CONFIGS, "kernel_shaped", "glm5_next", "smollm2"]
    for name in tiny_models.CONFIGS.keys() & names:
        with tempfile.TemporaryDirectory() as folder:
            prompts = [tiny_models.random_prompt(length) for length in (1, 7, 32, 150)]
            if "num_experts_per_tok" in tiny_models.CONFIGS[name]:
                # In bfloat16, most of the error is from the rare tokens that change an expert.
                prompts += [tiny_models.random_prompt(120, seed) for seed in range(8)]
            record(name, tiny_models.write_model(folder, name), prompts)
    if "kernel_shaped" in names:
        with tempfile.TemporaryDirectory() as folder:
            tiny_models.write_model(folder, "qwen2", **tiny_models.KERNEL_SHAPED)
            record("kernel_shaped", folder, [tiny_models.random_prompt(n) for n in (1, 19, 165)])
    if "glm5_next" in names:
        with tempfile.TemporaryDirectory() as folder:
            prompts = [tiny_models.random_prompt(length) for length in (1, 6, 35, 148)]
            record("glm5_next", tiny_glm.write_model(folder), prompts)
            tiny_glm.write_model(folder, **tiny_glm.UNBOUNDED)
            record("glm5_next_unbounded", folder, prompts[1:2])
    if "smollm2" not in names:
        return
    tokenizer = AutoTokenizer.from_pretrained(tiny_models.SMOL)
    chats = [[{"role": "user", "content": question}] for question in QUESTIONS]
    prompts = tokenizer.apply_chat_template(chats, add_generation_prompt=True, return_dict=False)
    record("smollm2", tiny_models.SMOL, prompts, questions=QUESTIONS)


if __name__ == "__main__":
    main()
