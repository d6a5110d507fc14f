"""The same workloads on other engines, where they are installed. Nothing here needs JAX."""

from importlib.util import find_spec

from gpu_checks.common import Run, model_folder


def _lacks(run: Run, package: str) -> bool:
    if missing := find_spec(package) is None:
        run.record(f"{package} is not installed, so it is not timed; see --peer-python")
    return missing


def pytorch(run: Run) -> None:
    if _lacks(run, "torch"):
        return
    import torch

    from gpu_checks.torch_llama import GraphedLlama

    if not (run.tiny or torch.cuda.is_available()):
        return run.record("this build of PyTorch sees no card, so it is not timed")
    run.time_workloads(GraphedLlama(run.model, "cpu" if run.tiny else "cuda").generate)


def vllm(run: Run) -> None:
    if _lacks(run, "vllm"):
        return
    from vllm import LLM, SamplingParams

    def generate(prompts: list[list[int]], length: int) -> None:
        params = SamplingParams(temperature=0, max_tokens=length, ignore_eos=True, detokenize=False)
        llm.generate([{"prompt_token_ids": prompt} for prompt in prompts], params, use_tqdm=False)

    with model_folder(run.model) as folder:
        options = {"enable_prefix_caching": False, "max_num_seqs": 256}
        llm = LLM(folder, load_format="dummy", skip_tokenizer_init=True, **options)
        run.time_workloads(generate)


def sglang(run: Run) -> None:
    if _lacks(run, "sglang"):
        return
    from sglang import Engine

    def generate(prompts: list[list[int]], length: int) -> None:
        params = {"temperature": 0, "max_new_tokens": length, "ignore_eos": True}
        engine.generate(input_ids=prompts, sampling_params=params)

    with model_folder(run.model) as folder:
        options = {"skip_tokenizer_init": True, "disable_radix_cache": True}
        engine = Engine(model_path=folder, load_format="dummy", **options)
        run.time_workloads(generate)
        engine.shutdown()
