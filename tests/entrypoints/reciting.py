"""A real checkpoint that recites a given reply: each token determines the next."""

from itertools import pairwise

import numpy as np
from tokenizers import AddedToken, Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from tests.support import tiny_models

# In the manner of GLM's and Qwen3's. Both fail unless a call's arguments are an object.
_HISTORY = """
{%- for tool in tools or [] %}{{ tool | tojson }}{% endfor %}
{%- for m in messages %}<|turn|>{{ m.role }}:{{ m.reasoning_content }}{{ m.content }}
{%- for call in m.tool_calls %}<tool_call>CALL</tool_call>{% endfor %}
{%- endfor %}{{ note }}<|assistant|>"""
_GLM_CALL = """{{ call.function.name }}{% for key, value in call.function.arguments.items() -%}
<arg_key>{{ key }}</arg_key><arg_value>{{ value }}</arg_value>{% endfor %}"""
_HERMES_CALL = (
    "{{ {'name': call.function.name, 'arguments': dict(call.function.arguments)}|tojson }}"
)
GLM_TEMPLATE = _HISTORY.replace("CALL", _GLM_CALL) + "<think>"
HERMES_TEMPLATE = _HISTORY.replace("CALL", _HERMES_CALL) + "{# <think> #}"

GLM_REPLY = [
    *("Look it", " up.", "</think>", "One ", "<|turn|>", "moment.", "\n", "<tool_call>"),
    *("weather", "<arg_key>", "zip", "</arg_key>", "<arg_value>", "10115", "</arg_value>"),
    "</tool_call>",
]
HERMES_REPLY = [
    *("<think>", "Look it", " up.", "</think>", "One ", "<|turn|>", "moment.", "\n", "<tool_call>"),
    *('{"name": "weather", ', '"arguments": {"zip": "10115"}}', "</tool_call>"),
]
WEATHER = {
    "type": "function",
    "function": {
        "name": "weather",
        "parameters": {"type": "object", "properties": {"zip": {"type": "string"}}},
    },
}


def write_model(folder, template, reply, special_tags):
    """The reply follows the template's last token, and ends with EOS."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    inner = Tokenizer(models.BPE({letter: i for i, letter in enumerate(alphabet)}, []))
    inner.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    inner.decoder = decoders.ByteLevel()
    start = "<think>" if template.endswith("<think>") else "<|assistant|>"
    chain = [start, *reply, "<|end|>"]
    for piece in dict.fromkeys(["<|assistant|>", *chain]):
        if len(piece) > 1:
            special = piece.startswith("<|" if not special_tags else "<")
            inner.add_tokens([AddedToken(piece, special=special, normalized=False)])
    tokenizer = PreTrainedTokenizerFast(
        tokenizer_object=inner, eos_token="<|end|>", chat_template=template
    )
    ids = [token for piece in chain for token in inner.encode(piece).ids]
    assert len(set(ids)) == len(chain)
    tiny_models.write_model(
        folder, "llama", vocab_size=len(tokenizer), eos_token_id=ids[-1], num_hidden_layers=1
    )
    config, tensors = tiny_models.read_checkpoint(folder)
    tensors = {name: np.zeros(tensor.shape, np.float32) for name, tensor in tensors.items()}
    tensors["model.norm.weight"] += 1
    for place, (token, following) in enumerate(pairwise(ids)):
        tensors["model.embed_tokens.weight"][token, place] = 1
        tensors["lm_head.weight"][following, place] = 10
    tokenizer.save_pretrained(tiny_models.write_checkpoint(folder, config, tensors))
    return folder
