"""What the engine sends to the processes of `sandbox`."""

from typing import NamedTuple

from jaxbatch.trees import Tree


class Vocabulary(NamedTuple):
    tokenizer: str  # in the format of tokenizer.json
    num_tokens: int  # of the tokenizer
    vocab_size: int  # of the model
    eos: list[int]
    special_ids: list[int]


class Query(NamedTuple):
    """Asks for the masks of a sample's next token, and of those after its drafts."""

    sample: int  # a number that no other sample has
    new_tokens: list[int]  # since the sample's last query
    tree: Tree
    drafts: tuple[int, ...]
