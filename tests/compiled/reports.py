"""Compiles every case for one card: `python -m tests.compiled.reports h100 reports.json`.

It is a program because a process can compile for only one kind of card.
"""

import json
import sys
from pathlib import Path

from jaxbatch import SamplingParams
from jaxbatch.config import EngineConfig
from jaxbatch.estimate.report import estimate
from jaxbatch.estimate.workload import Workload
from scripts.benchmarks.gpu_checks.common import LLAMA_8B, model_folder

LAYERS, CONTEXT, BATCHES = 4, 1024, (1, 32, 256)
LLAMA = LLAMA_8B | {"num_hidden_layers": LAYERS, "max_position_embeddings": 131072}
GREEDY, CUT = SamplingParams(temperature=0), SamplingParams(top_k=50, top_p=0.9)
TREES = {"speculative_config": {"method": "ngram", "tree": [2, 2]}}
WINDOWED = {"model_type": "mistral", "architectures": None, "sliding_window": 512}
OTHER_SHAPES = {
    "heads of 64": (
        {"head_dim": 64, "num_attention_heads": 24, "hidden_size": 1536},
        {"page_size": 16},
    ),
    "heads of 128, trees": ({}, TREES | {"attention_backend": "portable"}),
    "heads of 256, a window": (WINDOWED | {"head_dim": 256, "num_attention_heads": 16}, TREES),
}


def reports(card):
    def report(workload, params=GREEDY, model=LLAMA, **options):
        with model_folder(model) as folder:
            return estimate(EngineConfig(model=folder, **options), params, card, workload)

    for batch in BATCHES:
        yield f"greedy {batch}", report(Workload(batch, CONTEXT, False))
        yield f"cut {batch}", report(Workload(batch, CONTEXT, False), CUT)
        yield f"sharded {batch}", report(Workload(batch, CONTEXT, False), tensor_parallel_size=8)
    yield "prefill", report(Workload(1, 4096, True))
    for name, (changes, options) in OTHER_SHAPES.items():
        model = LLAMA | {"num_hidden_layers": 1} | changes
        yield name, report(Workload(32, CONTEXT, False), model=model, **options)


if __name__ == "__main__":
    Path(sys.argv[2]).write_text(json.dumps(dict(reports(sys.argv[1]))))
