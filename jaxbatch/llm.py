"""The public face of the engine."""

import os
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from numbers import Integral
from types import SimpleNamespace
from typing import Any, Self

from tqdm.auto import tqdm

from jaxbatch.config import EngineConfig, read_config_file
from jaxbatch.engine.beam_search import search_output
from jaxbatch.engine.input.conversations import render_chat
from jaxbatch.engine.input.processor import CheckedParams, CheckedRequest
from jaxbatch.engine.output.handle import RequestHandle
from jaxbatch.engine.reply_form import PLAIN, ReplyForm
from jaxbatch.errors import InputError, warn
from jaxbatch.lora.request import LoRARequest
from jaxbatch.outputs import BeamSearchOutput, CompletionOutput, RequestOutput
from jaxbatch.sampling_params import BeamSearchParams, SamplingParams
from jaxbatch.vllm_arguments import without_vllm_arguments

Prompt = str | Sequence[int] | Mapping[str, Any]  # text, token ids, or see `jaxbatch.inputs`
Conversation = Sequence[Mapping[str, Any]]
OneOrEach = SamplingParams | Sequence[SamplingParams] | None
LoRARequests = LoRARequest | Sequence[LoRARequest | None] | None  # one for all prompts, or each's


class LLM:
    """A model on its devices, ready for requests. `options` are the fields of `EngineConfig`."""

    def __init__(self, model: str | os.PathLike[str], **options: Any) -> None:
        options["model"] = model
        config = EngineConfig(**options)
        from jaxbatch.engine.engine import Engine  # imports JAX, which takes a second

        self._engine = engine = Engine(config)
        # What scripts for vLLM read.
        self.model_config = SimpleNamespace(
            model=config.model, max_model_len=engine.checker.capacity.max_model_len
        )
        self.llm_engine = SimpleNamespace(model_config=self.model_config)

    @classmethod
    def from_config(cls, path: str | os.PathLike[str], **overrides: Any) -> Self:
        """From a YAML file of options."""
        options = read_config_file(path) | overrides
        if "model" not in options:
            raise InputError(f"the config file {path} names no model: add a line 'model: NAME'")
        return cls(**options)

    def submit(
        self,
        prompt: Prompt,
        sampling_params: SamplingParams | None = None,
        *,
        lora_request: LoRARequest | None = None,
    ) -> RequestHandle:
        """Start one request and return at once. Any thread may call this."""
        requests = self._with_adapters(self._check([prompt], sampling_params), lora_request)
        return self._engine.submit(requests)[0]

    def generate(
        self,
        prompts: Prompt | Iterable[Prompt] | None = None,
        sampling_params: OneOrEach = None,
        *,
        use_tqdm: bool = True,
        lora_request: LoRARequests = None,
        **vllm_arguments: Any,
    ) -> list[RequestOutput]:
        """One result a prompt, in order. If any prompt is refused, none is started.

        If the mesh spans processes, all must call this with the same arguments.
        """
        if (ids := vllm_arguments.pop("prompt_token_ids", None)) is not None and prompts is None:
            prompts = ids
        elif ids is not None:
            raise InputError("give prompts or prompt_token_ids, not both")
        _accept(vllm_arguments)
        listed = _listed(prompts)
        return self._generate(lambda: self._check(listed, sampling_params), lora_request, use_tqdm)

    def beam_search(
        self,
        prompts: Prompt | Iterable[Prompt],
        params: BeamSearchParams,
        *,
        use_tqdm: bool = False,
        lora_request: LoRARequests = None,
        **vllm_arguments: Any,
    ) -> list[BeamSearchOutput]:
        """The `beam_width` best outputs that the search finds for each prompt."""
        _accept(vllm_arguments)
        checker, listed = self._engine.checker, _listed(prompts)
        pairs = [(prompt, params) for prompt in listed]
        results = self._generate(lambda: _each(checker.check_search, pairs), lora_request, use_tqdm)
        return [search_output(result, checker.tokenizer) for result in results]

    def chat(
        self,
        messages: Conversation | Sequence[Conversation],
        sampling_params: OneOrEach = None,
        use_tqdm: bool = True,
        *,
        chat_template: str | None = None,
        add_generation_prompt: bool = True,
        continue_final_message: bool = False,
        tools: list[dict[str, Any]] | None = None,
        chat_template_kwargs: dict[str, Any] | None = None,
        lora_request: LoRARequests = None,
        **vllm_arguments: Any,
    ) -> list[RequestOutput]:
        """`generate`, for one conversation or a list of them, through the chat template."""
        _accept(vllm_arguments)
        tokenizer = self._engine.checker.require_tokenizer("conversations")
        options = {
            "chat_template": chat_template,
            "add_generation_prompt": add_generation_prompt and not continue_final_message,
            "continue_final_message": continue_final_message,
            "tools": tools,
        } | (chat_template_kwargs or {})
        several = isinstance(messages, list | tuple) and all(
            isinstance(item, list | tuple) or hasattr(item, "tolist") for item in messages
        )

        def render(conversation: Any, params: SamplingParams) -> Prompt:
            truncated = bool(params.truncate_prompt_tokens)
            text, ids, warnings = render_chat(tokenizer, conversation, options, truncated=truncated)
            for warning in warnings:
                warn(warning)
            return {"prompt": text, "prompt_token_ids": ids}

        conversations = list(messages) if several else [messages]
        form = ReplyForm(starts_text=not options["continue_final_message"])
        check = partial(self._check, conversations, sampling_params, form, render)
        return self._generate(check, lora_request, use_tqdm)

    def stream(
        self,
        prompt: Prompt,
        sampling_params: SamplingParams | None = None,
        *,
        lora_request: LoRARequest | None = None,
    ) -> Iterator[CompletionOutput]:
        """Yield a sample's new text and tokens as they come. Leaving early aborts the request."""
        requests = self._with_adapters(self._check([prompt], sampling_params), lora_request)

        def deltas() -> Iterator[CompletionOutput]:
            with self._engine.running(self._engine.open(requests)) as (handle,):
                yield from handle

        return deltas()

    def warmup(self) -> None:
        """Compile every program now. Otherwise each is compiled when it is first needed."""
        self._engine.weight_manager.check_awake()
        self._engine.loop.warmup()

    def update_weights(
        self,
        weights: Any,
        *,
        in_flight: bool = False,
        reset_running_requests: bool = False,
        partial: bool = False,
    ) -> None:
        """Replace the weights: from a checkpoint's path, a module from `load_model` or its
        `nnx.State`, or Hugging Face tensor names with JAX or NumPy arrays, as a mapping or as
        pairs. They are copied. With `partial`, tensors that are left out keep their values.

        Requests that were submitted before this call end with the old weights. Later ones wait,
        and get the new. With `in_flight`, open requests instead go on with the new weights, and
        keep their KV unless `reset_running_requests` has it recomputed.

        If the weights are refused, nothing changes. But an iterator's are written as they come:
        if it fails half way, no request runs until another update has made up for that.
        """
        manager = self._engine.weight_manager
        manager.update_weights(weights, in_flight, reset_running_requests, partial)

    def update_lora(
        self,
        lora_request: LoRARequest,
        weights: Any,
        *,
        lora_alpha: float | None = None,
        in_flight: bool = False,
        reset_running_requests: bool = False,
    ) -> None:
        """Give the adapter that `lora_request` names these weights: a module with adapters, a
        PEFT folder, or PEFT's tensor names with their arrays and a `lora_alpha`. They are copied.

        Open requests fare as in `update_weights`. If the weights are refused, nothing changes.
        """
        engine, flags = self._engine, (in_flight, reset_running_requests)
        engine.weight_manager.update_lora(
            engine.adapters, lora_request, weights, lora_alpha, *flags
        )

    def pause(self) -> None:
        """Finish the steps in flight, and make no more until `resume`. Open requests keep their
        tokens and their KV, and new ones wait."""
        self._engine.weight_manager.pause()

    def resume(self) -> None:
        """End a `pause`."""
        self._engine.weight_manager.resume()

    def sleep(self, level: int = 1) -> None:
        """Wait for the open requests, and free the KV's memory on this process's devices.

        With `level=2` the weights leave too, for host memory.
        """
        self._engine.weight_manager.sleep(level)

    def wake_up(self, tags: list[str] | None = None) -> None:
        """Take back the memory that `sleep` gave up. With `["weights"]`, only the weights'."""
        self._engine.weight_manager.wake_up(tags)

    def reset_prefix_cache(
        self, reset_running_requests: bool = False, reset_connector: bool = False
    ) -> bool:
        """Wait for the open requests, and forget the cached pages. The arguments are vLLM's."""
        self._engine.weight_manager.reset_prefix_cache()
        return True

    def get_default_sampling_params(self) -> SamplingParams:
        """Those of a call that gives none: see the option `generation_config`."""
        return SamplingParams(**self._engine.sampling_defaults)

    def stats(self) -> dict[str, int]:
        """Counters since the start, and gauges such as `pages_in_use`."""
        return self._engine.loop.stats()

    def get_tokenizer(self) -> Any:
        """A copy of the model's transformers tokenizer."""
        return self._engine.checker.require_tokenizer("calls of get_tokenizer").callers_copy

    def close(self) -> None:
        """Abort open requests and free the device's memory."""
        self._engine.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self._engine.close(error if isinstance(error, Exception | KeyboardInterrupt) else None)

    def _generate(
        self, check: Callable[[], list[CheckedRequest]], lora_request: LoRARequests, use_tqdm: bool
    ) -> list[RequestOutput]:
        collectors = self._engine.open_together(lambda: self._with_adapters(check(), lora_request))
        with self._engine.running(collectors) as handles:
            if use_tqdm and self._engine.leads:
                self._show_progress(handles)
            return [handle.result() for handle in handles]

    def _check(
        self,
        prompts: list[Any],
        params: OneOrEach,
        form: ReplyForm = PLAIN,
        render: Callable[[Any, SamplingParams], Prompt] = lambda prompt, _: prompt,
    ) -> list[CheckedRequest]:
        if not isinstance(params, list | tuple):
            one = self.get_default_sampling_params() if params is None else params
            params = [one] * len(prompts)  # type: ignore[list-item]
        if len(params) != len(prompts):
            raise InputError(
                f"there are {len(prompts)} prompts and {len(params)} SamplingParams: "
                "give one for all, or one for each"
            )
        checker = self._engine.checker
        known: dict[int, CheckedParams] = {}

        def check(prompt: Any, own: Any) -> CheckedRequest:
            if (checked := known.get(id(own))) is None:
                checked = known[id(own)] = checker.check_params(own, form)
                for warning in checked.warnings:
                    warn(warning)
            return checker.check_prompt(render(prompt, checked.params), checked)

        return _each(check, list(zip(prompts, params)))

    def _with_adapters(
        self, requests: list[CheckedRequest], named: LoRARequests
    ) -> list[CheckedRequest]:
        if named is None:
            return requests
        each = named if isinstance(named, list | tuple) else [named] * len(requests)
        if len(each) != len(requests):
            raise InputError(
                f"there are {len(requests)} prompts and {len(each)} items in lora_request: "
                "give one LoRARequest for all, or an item for each"
            )
        adapters = map(self._engine.adapters.get, each)
        return [replace(request, adapter=own) for request, own in zip(requests, adapters)]

    def _show_progress(self, handles: list[RequestHandle]) -> None:
        start, before = time.perf_counter(), self.stats()["generated_tokens"]
        with tqdm(total=len(handles), desc="Generating", unit="prompt") as bar:
            while handles:
                with suppress(TimeoutError):
                    handles[-1].result(timeout=0.25)
                handles = [handle for handle in handles if not handle.done()]
                rate = (self.stats()["generated_tokens"] - before) / (time.perf_counter() - start)
                bar.set_postfix_str(f"{rate:.1f} tokens/s", refresh=False)
                bar.n = bar.total - len(handles)
                bar.refresh()


def _listed(prompts: Any) -> list[Any]:
    single = isinstance(prompts, str | bytes | Mapping) or not isinstance(prompts, Iterable)
    if single:
        return [prompts]
    listed = list(prompts.tolist() if hasattr(prompts, "tolist") else prompts)
    return [listed] if listed and isinstance(listed[0], Integral) else listed


def _accept(vllm_arguments: dict[str, Any]) -> None:
    if unknown := without_vllm_arguments("request", vllm_arguments):
        raise TypeError(f"got an unexpected keyword argument {min(unknown)!r}")


def _each(
    check: Callable[[Any, Any], CheckedRequest], pairs: list[tuple[Any, Any]]
) -> list[CheckedRequest]:
    """Checks prompts with their parameters. An error says which prompt it is about."""
    requests = []
    for index, pair in enumerate(pairs):
        try:
            requests.append(check(*pair))
        except InputError as error:
            raise error.about(f"prompt {index}") if pairs[1:] else error from None
    return requests
