"""In the manner of vLLM's examples: plain generation, chat, and structured output."""

import sys
from enum import StrEnum

from pydantic import BaseModel
from vllm import LLM, SamplingParams
from vllm.sampling_params import StructuredOutputsParams


class Size(StrEnum):
    SMALL = "small"
    LARGE = "large"


class Order(BaseModel, extra="forbid"):
    size: Size
    to_go: bool


llm = LLM(model=sys.argv[1], max_model_len=256, enforce_eager=True, generation_config="auto")
params = llm.get_default_sampling_params()
params.max_tokens, params.temperature, params.top_p = 8, 0.8, 0.95

for output in llm.generate(["A kettle is", "Rivers run"], params):
    assert output.finished and output.outputs[0].finished()
    print(f"{output.prompt!r} -> {output.outputs[0].text!r}")

conversation = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Tea?"}]
assert len(llm.chat([conversation] * 3, params, use_tqdm=False)) == 3


def constrained(**form):
    params = SamplingParams(structured_outputs=StructuredOutputsParams(**form), max_tokens=99)
    return llm.generate(prompts="An order:", sampling_params=params)[0].outputs[0].text


assert constrained(choice=["tea", "coffee"]) in ("tea", "coffee")
assert constrained(regex=r"\d{2}").isdigit()
assert constrained(grammar='root ::= "cups: " [1-3]')[:-1] == "cups: "
print(Order.model_validate_json(constrained(json=Order.model_json_schema())))
