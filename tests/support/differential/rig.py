"""Builds a combination's engine, with its models and workers, and checks it."""

import re
from collections import Counter
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import cache, partial
from random import Random
from unittest.mock import patch

from jaxbatch import LLM, BeamSearchParams, InputError, LoRARequest
from jaxbatch.scheduler import swapping
from tests.support import tiny_families, tiny_glm, tiny_models
from tests.support.differential.combinations import GLM, LAYERS, draw_combination
from tests.support.differential.comparison import compare
from tests.support.differential.requests import draw_requests, play
from tests.support.helpers import ids
from tests.support.processes import Workers
from tests.support.quick import quick_programs
from tests.support.tiny_adapters import write_adapter

COUNTERS = [
    "preemptions",
    "prefix_hit_tokens",
    "draft_tokens",
    "accepted_tokens",
    "handed_off_tokens",
    "fetched_bytes",
    "link_raw_bytes",
]
PLAIN = {"max_num_seqs": 3, "max_num_batched_tokens": 8, "page_size": 32, "num_pages": 12}

AS_PLAIN = ("logprobs_mode", "enable_lora", "enable_return_routed_experts")
ADAPTED = r"(?<!mtp)\.layers\.[0-3]\.(self_attn|mlp)\.([qkvo]|gate|up|down)_proj$"


class Rig:
    """It keeps the plain engine and the workers of one model at a time."""

    def __init__(self, folder):
        self._folder, self._current, self._options = folder, None, {}
        self._workers = Workers(folder, None)
        self._addresses, self._plain = {}, {}
        self.model, self._adapters = cache(self._write_model), cache(self._write_adapters)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.close()

    def check(self, seed, draws):
        """Raises, or returns counts of what the seed has exercised."""
        combination, refused = draw_combination(seed)
        if refused:
            self._check_refusal(refused[0])
        counts, rng = Counter({"refusals": bool(refused)}), Random(f"updates {seed}")
        with self.engine(combination) as llm:
            for draw in range(draws):
                requests = _draw_fitting(llm, f"{seed} {draw}")
                if combination.options["enable_lora"]:
                    usual, other = self._adapters(combination.family)
                    choices = [None, other, *[usual] * 3]  # so that prefixes are still shared
                    requests = [replace(own, adapter=rng.choice(choices)) for own in requests]
                # An update drops the prefix cache, so the first draw has none.
                update = partial(self._update, llm, rng, counts) if draw else lambda: None
                results = play(llm, requests, update)
                stats = llm.stats()
                assert stats["pages_in_use"] == stats["host_pages_in_use"] == 0, stats
                assert stats["rejoins"] == 0, "a worker was lost"
                counts += compare(self.plain(combination), requests, results)
        return counts + Counter({name: stats[name] for name in COUNTERS})

    @contextmanager
    def engine(self, combination):
        self._turn_to(combination)
        options = combination.options | self._options
        for role in ("workers", "prefill_workers"):
            options[role] = [self._worker(*mesh) for mesh in options[role]]
        if "model" in (drafts := options["speculative_config"] or {}):
            options["speculative_config"] = drafts | {"model": self.model(drafts["model"])}
        with ExitStack() as stack:
            stack.enter_context(patch.object(swapping, "TIME_SLICE_TOKENS", combination.time_slice))
            quick = not combination.usual_programs
            stack.enter_context(quick_programs(not combination.all_buckets, quick, quick))
            options["attention_backend"] = "xla" if combination.plain_xla else "auto"
            llm = LLM(self.model(*self._current), dtype="float32", **options)
            yield stack.enter_context(llm)

    def plain(self, combination):
        self._turn_to(combination)
        same = {name: value for name, value in combination.options.items() if name in AS_PLAIN}
        if (mode := tuple(same.items())) not in self._plain:
            options = PLAIN | self._options | same | {"enable_prefix_caching": False}
            with quick_programs():
                self._plain[mode] = LLM(self.model(*self._current), dtype="float32", **options)
        return self._plain[mode]

    def close(self):
        self._workers.kill()
        for llm in self._plain.values():
            llm.close()
        self._addresses, self._plain = {}, {}

    def _update(self, llm, rng, counts):
        """Sometimes, in flight, to the weights that it has."""
        if rng.random() < 0.7:
            recompute, folder = rng.random() < 0.3, self.model(*self._current)
            llm.update_weights(folder, in_flight=True, reset_running_requests=recompute)
            counts["updates in flight"] += 1

    def _check_refusal(self, combination):
        try:
            with self.engine(combination):
                raise AssertionError(f"it was not refused: {combination}")
        except InputError as error:
            assert re.search("|".join(combination.refusals()), str(error)), combination

    def _turn_to(self, combination):
        if (wanted := (combination.family, combination.quantized)) != self._current:
            self.close()
            self._current = wanted
            self._options = {"quantization": "fp8"} if combination.quantized == "fp8" else {}

    def _worker(self, stages, shards):
        if (stages, shards) not in self._addresses:
            self._addresses[stages, shards] = self._start_worker(stages, shards).address
        return self._addresses[stages, shards]

    def _start_worker(self, stages, shards, **options):
        flags = "--pipeline-parallel-size", stages, "--tensor-parallel-size", shards
        return self._workers.start(*flags, model=self.model(*self._current), **options)

    def _write_adapters(self, family):
        own = ((rank, self._folder / f"{family}-adapter-{rank}") for rank in (2, 5))
        model = self.model(family)
        return [LoRARequest("a", n, write_adapter(model, at, n, 4, ADAPTED)) for n, at in own]

    def _write_model(self, family, quantized=None):
        folder = self._folder / f"{family}-{quantized}"
        if quantized == "gptq":
            tiny_models.write_gptq(self.model(family), folder, 8, desc_act=True)
        elif family == GLM:
            tiny_glm.write_model(folder)
        elif family in tiny_families.CONFIGS:
            tiny_families.write_model(folder, family)
        else:
            tiny_models.write_model(folder, family, num_hidden_layers=LAYERS[family])
        return tiny_models.write_tokenizer(folder)


def _draw_fitting(llm, seed):
    """Several samples of a long prompt can exceed the smallest pools."""
    requests, checker = draw_requests(seed), llm._engine.checker
    try:
        for request in requests:
            is_search = isinstance(request.params, BeamSearchParams)
            (checker.check_search if is_search else checker.check)(
                ids(request.prompt), request.params
            )
    except InputError as error:
        if "but the pool has" not in str(error):
            raise
        return _draw_fitting(llm, f"{seed} again")
    return requests
