"""What quantisation costs a model in perplexity, with bfloat16 activations.

    scripts/run python scripts/benchmarks/perplexity.py [--model NAME] [--text FILE]

The 4-bit model is rounded to nearest in groups of 64. AWQ and GPTQ calibrate, and so do better.
"""

import argparse
import tempfile
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np

from jaxbatch import LLM, SamplingParams
from jaxbatch.loader.folder import ModelFolder
from tests.support.tiny_models import SMOL, write_gptq

WINDOW = 512


def perplexity(model: str, tokenizer: str, text: str, num_windows: int, **options: str) -> float:
    """Over windows of tokens that are spread evenly through the text."""
    sizes = {"max_num_batched_tokens": WINDOW, "max_model_len": WINDOW + 1, "num_pages": 32}
    with LLM(model, tokenizer=tokenizer, dtype="bfloat16", **sizes, **options) as llm:
        tokens = llm.get_tokenizer().encode(text, verbose=False)
        starts = np.linspace(0, len(tokens) - WINDOW, num_windows, dtype=int)
        windows = [{"prompt_token_ids": tokens[start : start + WINDOW]} for start in starts]
        params = SamplingParams(temperature=0, max_tokens=1, prompt_logprobs=0)
        logprobs = [
            entry[token].logprob
            for result in llm.generate(windows, params, use_tqdm=False)
            for token, entry in zip(result.prompt_token_ids[1:], result.prompt_logprobs[1:])
        ]
    return float(np.exp(-np.mean(logprobs)))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=SMOL, help="with one safetensors file")
    parser.add_argument("--text", type=Path, help="default: the reference that Python's help() has")
    parser.add_argument("--windows", type=int, default=16, help=f"of {WINDOW} tokens")
    args = parser.parse_args()
    text = args.text.read_text() if args.text else "\n".join(topics[key] for key in sorted(topics))
    source = ModelFolder.open(args.model).weight_files()[0].parent
    with tempfile.TemporaryDirectory() as folder:
        variants = {
            "bfloat16": (args.model, {}),
            "FP8 weights": (args.model, {"quantization": "fp8"}),
            "4-bit weights": (str(write_gptq(source, Path(folder), 64)), {}),
            "FP8 KV cache": (args.model, {"kv_cache_dtype": "fp8"}),
        }
        for name, (model, options) in variants.items():
            found = perplexity(model, args.model, text, args.windows, **options)
            print(f"{name:14}{found:8.3f}", flush=True)


if __name__ == "__main__":
    main()
