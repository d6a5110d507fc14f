"""Draws an engine's features from a seed, and says which combinations it must refuse."""

import math
from dataclasses import dataclass, replace
from random import Random

from tests.support import tiny_families
from tests.support.helpers import mesh

GLM = "glm5_next"
LAYERS = dict.fromkeys(["llama", "llama3", "mistral", "qwen3", "mixtral"], 4)
LAYERS |= {"qwen2": 5, "qwen3_moe": 6, GLM: 5}
FIRST_FAMILIES = list(LAYERS)
FURTHER_SEEDS = 1000  # from this seed on, the families of `tiny_families.py` take turns
LAYERS |= dict.fromkeys(tiny_families.CONFIGS, 4) | {"gemma4_small": 5}
WITH_EXPERTS = {"mixtral", "qwen3_moe", GLM} | tiny_families.WITH_EXPERTS
WITH_MTP = {GLM} | tiny_families.WITH_MTP
CHAIN_ONLY = {GLM, "deepseek_v32", "glm_moe_dsa"} | tiny_families.GATED_DELTA
WORKER_MESHES = [(1, 1), (2, 1), (1, 2)]  # stages and shards
SMALLEST_POOL = 96  # tokens: a sequence of any request fits alone


@dataclass(frozen=True)
class Combination:
    family: str
    options: dict  # `LLM`'s, with a mesh for each worker's address and a family for a draft model
    all_buckets: bool  # or only the largest, which compiles several times faster
    time_slice: int
    plain_xla: bool = False  # it has none of our kernels, and its workers have
    quantized: str | None = None  # "fp8" as it loads, or a checkpoint in "gptq" with desc_act
    usual_programs: bool = True  # or the suite's quick ones: see `tests/support/quick.py`

    def refusals(self):
        """Patterns, one of which the engine's error must match. None if it must start."""
        own, is_glm = self.options, self.family == GLM
        drafts = own["speculative_config"] or {}
        stages = [own["pipeline_parallel_size"], *(stages for stages, _ in own["workers"])]
        mtp, branches = drafts.get("method") == "mtp", max(drafts.get("tree", [1])) > 1
        known = {
            "has no experts": own["enable_expert_parallel"] and self.family not in WITH_EXPERTS,
            "multi-token prediction layer": mtp and self.family not in WITH_MTP,
            "'mtp' drafts a chain": mtp and branches,
            "can follow only a chain": self.family in CHAIN_ONLY and branches,
            "draft model .* has recurrent layers": drafts.get("model") == GLM,
            "would split the model's pools": is_glm and own["page_size"] % 4,
            "does not divide the model's 2 heads": is_glm and own["tensor_parallel_size"] > 2,
            r"exceeds .* \d layers": sum(stages) > LAYERS[self.family],
        }
        return [pattern for pattern, applies in known.items() if applies]

    def features(self):
        own, drafts = self.options, self.options["speculative_config"] or {}
        present = {
            self.family: True,
            "stages": own["pipeline_parallel_size"] > 1,
            "tensor parallel": own["tensor_parallel_size"] > 1,
            "data parallel": own["data_parallel_size"] > 1,
            "expert parallel": own["enable_expert_parallel"],
            "links": own["workers"],
            "hand-off": own["prefill_workers"],
            drafts.get("method"): drafts,
            "tree": "tree" in drafts,
            "prefix cache": own["enable_prefix_caching"],
            "host offload": own["num_host_pages"],
            "LoRA": own.get("enable_lora"),
            "routed experts": own.get("enable_return_routed_experts"),
            "all buckets": self.all_buckets,
            "usual programs": self.usual_programs,
            "plain XLA": self.plain_xla,
            self.quantized: self.quantized,
        }
        return [name for name, holds in present.items() if holds]


def draw_combination(seed):
    """One that must run, and those before it that must be refused."""
    rng, refused = Random(f"combination {seed}"), []
    further = list(tiny_families.CONFIGS)
    family = rng.choice(FIRST_FAMILIES) if seed < FURTHER_SEEDS else further[seed % len(further)]
    while (combination := _draw(rng, family)).refusals():
        refused.append(combination)
    plain_xla = rng.random() < 0.25
    packed = "gptq" if family in FIRST_FAMILIES and family != GLM else "fp8"
    quantized = None if "mxfp4" in family else rng.choice([None, None, None, "fp8", packed])
    options = combination.options | {
        "enable_return_routed_experts": rng.random() < 0.5 and family in WITH_EXPERTS,
        "enable_lora": rng.random() < 0.3,
        "max_loras": rng.choice([1, 2]),
    }
    drawn = {"plain_xla": plain_xla, "quantized": quantized, "usual_programs": rng.random() < 0.15}
    return replace(combination, options=options, **drawn), refused


def _draw(rng, family):
    def pick(weights):
        return rng.choices(list(weights), list(weights.values()))[0]

    sizes = [9]
    while math.prod(sizes) > 8:
        sizes = pick({1: 6, 2: 3, 3: 1}), pick({1: 12, 2: 7, 4: 1}), pick({1: 2, 2: 1})
    meshes = rng.sample(WORKER_MESHES, 3)
    links, prefills = pick({0: 14, 1: 5, 2: 1}), pick({0: 14, 1: 5, 2: 1})
    page_size = pick({1: 1, 3: 1, 4: 4, 8: 3, 16: 1})
    tokens = pick({4: 1, 7: 1, 16: 4, 24: 2})
    options = mesh(*sizes) | {
        "enable_expert_parallel": rng.random() < (0.5 if family in WITH_EXPERTS else 0.05),
        "prefill_overlap_tokens": pick({16: 1, 1024: 3}),
        "workers": meshes[:links],
        "prefill_workers": meshes[links : links + prefills],
        "compression": rng.choice(["auto", "on", "off"]),
        "speculative_config": _draw_speculation(pick, family),
        "enable_prefix_caching": rng.random() < 0.7,
        "page_size": page_size,
        "num_pages": pick({1: 5, 2: 2, 8: 1}) * SMALLEST_POOL // page_size + pick({0: 1, 3: 1}),
        "num_host_pages": pick({0: 5, 2: 1, 12: 3}) * SMALLEST_POOL // page_size,
        "max_num_seqs": pick({3: 1, 8: 3}),
        "max_num_batched_tokens": tokens,
        "logprobs_mode": pick({"raw_logprobs": 7, "processed_logprobs": 1}),
    }
    if links:
        options["num_micro_batches"] = pick({None: 2, 1: 1, 3: 1})
    all_buckets = tokens <= 7 and not (links or prefills) and rng.random() < 0.4
    return Combination(family, options, all_buckets, pick({4: 3, 64: 1}))


def _draw_speculation(pick, family):
    method = pick({None: 7, "ngram": 7, "draft_model": 5, "mtp": 14 if family in WITH_MTP else 1})
    if method is None:
        return None
    shape = pick({(1,): 2, (1, 1, 1): 3, (1,) * 5: 1, (2, 1): 2, (2, 2, 1): 1, (3,): 1})
    options = {"method": method, "adaptive": pick({False: 3, True: 1})}
    options |= {"tree": list(shape)} if max(shape) > 1 else {"num_speculative_tokens": len(shape)}
    if method == "draft_model":
        options["model"] = pick({"llama": 5, "mistral": 2, "mixtral": 1, GLM: 1})
    return options
