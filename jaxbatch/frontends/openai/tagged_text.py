"""The text of a reply whose tags are special tokens, which the engine keeps or drops as one."""

from jaxbatch.engine.detokenizer import Detokenizer, TokenBytes
from jaxbatch.outputs import CompletionOutput
from jaxbatch.sampling_params import SamplingParams


class TaggedText:
    """Reads a sample's tokens again, and skips the special ones that are not tags."""

    def __init__(self, token_bytes: TokenBytes, tags: set[int], params: SamplingParams) -> None:
        self._detokenizer = Detokenizer(token_bytes, params.stop, skip_special=False)
        self._skipped = token_bytes.special_ids - tags
        self._min_tokens, self._count, self._stopped = params.min_tokens, 0, False

    def add(self, delta: CompletionOutput) -> str:
        by_token = delta.finish_reason == "stop" and not isinstance(delta.stop_reason, str)
        text = ""
        for token in delta.token_ids[:-1] if by_token else delta.token_ids:
            self._count += 1
            if token not in self._skipped and not self._stopped:
                piece, stop = self._detokenizer.add(token, self._count > self._min_tokens)
                text, self._stopped = text + piece, stop is not None
        return text + self._detokenizer.flush() if delta.finish_reason else text
