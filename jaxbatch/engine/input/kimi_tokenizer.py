"""Builds Kimi's tokenizer from its tiktoken.model.

The checkpoint reads that file with Python code of its own, which is never run. transformers can
convert it too, but would split words by another model's rules.
"""

import base64
import json
from pathlib import Path
from typing import Any

FILE = "tiktoken.model"

_LEAD, _SUFFIX = r"[^\r\n\p{L}\p{N}]?", "(?i:'(?:[stmd]|re|ve|ll))?"
_UPPER, _LOWER = (
    rf"[{cases}\p{{Lm}}\p{{Lo}}\p{{M}}&&[^\p{{Han}}]]" for cases in (r"\p{Lu}\p{Lt}", r"\p{Ll}")
)
# No token reaches across two of these pieces. Chinese characters are kept apart from other letters.
_PIECES = (
    r"\p{Han}+",
    f"{_LEAD}{_UPPER}*{_LOWER}+{_SUFFIX}",
    f"{_LEAD}{_UPPER}+{_LOWER}*{_SUFFIX}",
    r"\p{N}{1,3}",
    r" ?[^\s\p{L}\p{N}]+[\r\n]*",
    r"\s*[\r\n]+|\s+(?!\S)|\s+",
)


def load(folder: Path) -> Any:
    """A tokenizer of transformers."""
    from transformers import AddedToken, PreTrainedTokenizerFast
    from transformers.convert_slow_tokenizer import TikTokenConverter

    class Converter(TikTokenConverter):
        @staticmethod
        def load_tiktoken_bpe(tiktoken_url: str) -> dict[bytes, int]:
            """The base class needs the package tiktoken for this."""
            rows = (line.split() for line in Path(tiktoken_url).read_bytes().splitlines() if line)
            return {base64.b64decode(token): int(rank) for token, rank in rows}

    config = json.loads((folder / "tokenizer_config.json").read_bytes())
    if (kind := config.get("tokenizer_class")) != "TikTokenTokenizer":
        raise ValueError(f"{FILE} is read only for Kimi's TikTokenTokenizer, not for {kind}")
    backend = Converter(str(folder / FILE), "|".join(_PIECES)).converted()
    added = {int(token): fields for token, fields in config["added_tokens_decoder"].items()}
    for token in range(backend.get_vocab_size(), max(added) + 1):  # ids are given out in order
        fields = added.get(token, {"content": f"<|reserved_token_{token}|>", "special": True})
        special = fields.get("special", False)
        backend.add_tokens([AddedToken(fields["content"], special=special, normalized=False)])
    options = {key: config.get(key) for key in ("bos_token", "eos_token", "chat_template")}
    if (template := folder / "chat_template.jinja").exists():
        options["chat_template"] = template.read_text("utf-8")
    return PreTrainedTokenizerFast(tokenizer_object=backend, **options)
