"""Scores replies with transformers, for `check_chat.py`. It runs in the peers' environment.

Its argument is the model. It reads the cases from standard input, and prints the results, as JSON.
"""

import json
import sys
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer


def compute_in_float32(model: torch.nn.Module) -> None:
    """Each module is converted only while it runs, which takes half the memory."""

    def to_float32(module: torch.nn.Module, *_: Any) -> None:
        module.float()

    def to_bfloat16(module: torch.nn.Module, *_: Any) -> None:
        module.bfloat16()

    for module in model.modules():
        if list(module.parameters(recurse=False)):
            module.register_forward_pre_hook(to_float32)
            module.register_forward_hook(to_bfloat16)


@torch.no_grad()
def score(model: Any, tokenizer: Any, case: dict[str, Any]) -> dict[str, Any]:
    tokens, prompt = case["tokens"], None
    if chat := case["chat"]:
        prompt = tokenizer.apply_chat_template(
            chat.pop("messages"), add_generation_prompt=True, return_dict=False, **chat
        )
    ids = torch.tensor([case["prompt"] + tokens[:-1]])
    logprobs = model(ids, logits_to_keep=len(tokens)).logits[0].log_softmax(-1)
    chosen = logprobs[range(len(tokens)), tokens]
    return {"prompt": prompt, "logprobs": chosen.tolist(), "best": logprobs.amax(-1).tolist()}


def main() -> None:
    tokenizer = AutoTokenizer.from_pretrained(sys.argv[1])
    model = AutoModelForCausalLM.from_pretrained(sys.argv[1], dtype=torch.bfloat16).eval()
    compute_in_float32(model)
    print(json.dumps([score(model, tokenizer, case) for case in json.load(sys.stdin)]))


if __name__ == "__main__":
    main()
