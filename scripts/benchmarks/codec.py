"""The codec on a real model's activations and KV pages: the size of whole frames, and the rates.

Usage: codec.py [MODEL]

Rates are raw bytes for each second of this thread's CPU time, checksums included.
"""

import statistics
import sys
import time
from collections.abc import Callable
from pathlib import Path
from pydoc_data.topics import topics

import jax.numpy as jnp
import numpy as np
from transformers import AutoTokenizer

sys.path.insert(0, str(Path(__file__).parents[2]))

from jaxbatch.distributed.transport.frames import Message
from jaxbatch.layers.context import Context
from jaxbatch.loader.source import ModelSource
from tests.support.wire_format import decode_frame, encode_frame

TOKENS, PAGE_SIZE = 512, 64


def run_model(name: str, dtype: jnp.dtype) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Each layer's output [layers, tokens, width]; keys and values [layers, heads, tokens, dim]."""
    model = ModelSource.open(name).load(dtype)
    text = topics["execmodel"]  # English prose that comes with Python
    tokens = jnp.array(AutoTokenizer.from_pretrained(name).encode(text)[:TOKENS])
    outputs, keys, values = [], [], []

    def attend(backend, q, k, v, sinks):
        keys.append(k.swapaxes(0, 1))
        values.append(v.swapaxes(0, 1))
        return backend.plain(q, k, v, sinks)

    x = model.ends.embed(tokens)
    context = Context.plain(model.ends.rope, TOKENS)._replace(attend=attend)
    for layer in model.layers:
        outputs.append(x := layer(x, context))
    return np.stack(outputs), np.stack(keys), np.stack(values)


def frame(array: np.ndarray) -> bytes:
    return encode_frame(Message("activations", {"step": 1000}, [array]), compress=True)


def shares(array: np.ndarray, size: int, axis: int) -> str:
    """Of frames that each hold `size` tokens."""
    pieces = np.split(array, TOKENS // size, axis)
    found = [len(frame(piece)) / piece.nbytes for piece in pieces]
    return f"{statistics.mean(found):.3f} ({max(found):.3f})"


def rate(work: Callable[[], object], size: int) -> str:
    seconds = []
    for _ in range(200):
        start = time.thread_time()
        work()
        seconds.append(time.thread_time() - start)
    return f"{size / statistics.median(seconds) / 1e6:.0f} MB/s"


def report_rates(array: np.ndarray) -> None:
    encoded = frame(array)
    assert decode_frame(encoded).arrays[0].tobytes() == array.tobytes()
    encoding = rate(lambda: frame(array), array.nbytes)
    decoding = rate(lambda: decode_frame(encoded), array.nbytes)
    print(f"  {array.nbytes} bytes: encode {encoding}, decode {decoding}")


def main(name: str = "HuggingFaceTB/SmolLM2-135M-Instruct") -> None:
    for dtype in (jnp.bfloat16, jnp.float32):
        outputs, keys, values = run_model(name, dtype)
        layers, _, width = outputs.shape
        print(f"{outputs.dtype}: frame size over raw size, mean (worst)")
        for depth in (1, layers // 4, layers // 2, 3 * layers // 4, layers - 1):
            sizes = (f"{n} x {width}: {shares(outputs[depth - 1], n, 0)}" for n in (32, 64, 256))
            print(f"  after layer {depth:2}", *sizes, sep="   ")
        for what, pages in (("keys", keys), ("values", values)):
            print(f"  a page of {what}: {shares(pages, PAGE_SIZE, 2)}")
        report_rates(outputs[layers // 2, :32])
        report_rates(outputs[layers // 2 :].reshape(-1, width)[: 2**20 // outputs[0, 0].nbytes])


if __name__ == "__main__":
    main(*sys.argv[1:])
