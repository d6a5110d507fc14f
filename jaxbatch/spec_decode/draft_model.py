"""Drafts with a small model, which samples with the same noise as the model that it drafts for."""

from collections.abc import Iterator
from functools import partial
from itertools import count
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxbatch.records import Chunk, Plan, Prefix
from jaxbatch.runner.ahead_of_time import compile_ahead
from jaxbatch.runner.compilation import Programs
from jaxbatch.runner.forward.forward_pass import ForwardPass
from jaxbatch.runner.input_batch import bucket_for, bucket_sizes
from jaxbatch.runner.sample import ops
from jaxbatch.runner.sample.metadata import Rows, pack_rows
from jaxbatch.runner.sample.ops import Links
from jaxbatch.runner.setup import Setup
from jaxbatch.spec_decode.draft_pages import DraftPages
from jaxbatch.spec_decode.drafter import Drafter, Proposal
from jaxbatch.trees import Tree, levels, ranks

_LEAST_CANDIDATES = 4  # a draft's confidence is its share among them


class DraftModel(Drafter):
    """Each replica has a copy on one device of this process."""

    def __init__(self, setups: list[Setup], vocab_size: int, width: int, cost: float) -> None:
        """`vocab_size` is the other model's, and `width` the most children that a node has."""
        self.cost = cost
        self._copies = [Copy(setup, vocab_size, width) for setup in setups]

    def propose(self, wanted: list[tuple[Prefix, Tree]]) -> list[Proposal]:
        queued = [
            copy.draft([pair for pair in wanted if pair[0].replica == replica])
            for replica, copy in enumerate(self._copies)
        ]
        return [next(queued[prefix.replica]) for prefix, _ in wanted]

    def behind(self, prefix: Prefix) -> int:
        return len(prefix.tokens) - self._copies[prefix.replica].pages.computed(prefix)

    @property
    def compilations(self) -> int:
        return sum(len(copy.programs.compiled) for copy in self._copies)

    def warmup(self) -> Iterator[None]:
        for copy in self._copies:
            yield from copy.warmup()

    def sleep(self, weights_too: bool) -> None:
        for copy in self._copies:
            copy.forward.sleep(weights_too)

    def wake_up(self, weights_only: bool = False) -> None:
        for copy in self._copies:
            if weights_only:
                copy.forward.weights.restore()
                continue
            copy.forward.wake_up()
            copy.pages.clear()

    def close(self) -> None:
        for copy in self._copies:
            copy.forward.close()


class Copy:
    """All sequences go down their trees together, a step for each depth. The tokens stay on the
    device until the last: a step finds them among the candidates of the step before."""

    def __init__(
        self, setup: Setup, vocab_size: int, width: int, programs: Programs | None = None
    ) -> None:
        self._setup, self.programs = setup, programs or Programs(setup.mesh)
        self.forward = ForwardPass(setup, self.programs)
        self.pages = DraftPages(setup.capacity.page_size)
        self._capacity = setup.capacity
        self._vocab_size = min(vocab_size, setup.source.config.vocab_size)
        self._width = min(max(width, _LEAST_CANDIDATES), self._vocab_size)
        self._row_buckets = bucket_sizes(setup.capacity.max_rows, setup.capacity.buckets[0])
        self._no_candidates = setup.mesh.zeros(
            np.zeros(self._row_buckets[-1] * self._width, np.int32)
        )

    def draft(self, wanted: list[tuple[Prefix, Tree]]) -> Iterator[Proposal]:
        """Queues the work. Iterating waits for it."""
        chunks = dict(enumerate(self._catch_up([prefix for prefix, _ in wanted])))
        candidates, steps = self._no_candidates, []
        places: list[dict[int, tuple[int, int]]] = [{} for _ in wanted]  # by node: step and index
        for depth in count(1):
            if not chunks:
                break
            candidates, shares = self._step(tuple(chunks.values()), candidates)
            steps.append((candidates, shares))
            row, deeper = 0, {}
            for number, chunk in chunks.items():
                (prefix, tree), own = wanted[number], places[number]
                above, level, *below = levels(tree)[depth - 1 :]
                for node in level:
                    index = (row + tree[node - 1] - above.start) * self._width
                    own[node] = depth - 1, index + ranks(tree)[node - 1]
                row += len(above)
                if below:
                    self.pages.overwrite(prefix, level.stop - 1)
                    deeper[number] = chunk._replace(
                        start=len(prefix.tokens) - 1 + level.start,
                        tokens=tuple(~own[node][1] for node in level),
                        tree=tree[: level.stop - 1],
                    )
            chunks = deeper

        def read() -> Iterator[Proposal]:
            found = jax.device_get(steps)
            for (_, tree), own in zip(wanted, places):
                drafts = {
                    n: (found[s][0].item(i), found[s][1].item(i)) for n, (s, i) in own.items()
                }
                yield Proposal.within(tree, drafts)

        return read()

    def warmup(self) -> Iterator[None]:
        sizes = self._vocab_size, self._width
        yield from compile_ahead(
            self._setup, self.programs, lambda own: Copy(own.setup, *sizes, own)._run_all()
        )
        yield from self._run_all()

    def _run_all(self) -> Iterator[None]:
        yield from self.forward.warmup(self._no_candidates)
        for size in self._row_buckets:
            for random in (False, True):
                links = Links(False, random, random, random, None)
                jax.block_until_ready(self._choose((), size, links))
                yield

    def _catch_up(self, prefixes: list[Prefix]) -> list[Chunk]:
        """Runs known tokens until the rest fit in one step, and returns the chunks of that."""
        chunks = []
        for prefix in prefixes:
            start = self.pages.computed(prefix)
            self.pages.fill(prefix, start)
            tokens = tuple(prefix.tokens[start:])
            # With seat 0, `ON_DEVICE` is the first candidate, as any other ~index is its own.
            where = prefix.request, prefix.sample_index, 0, start
            chunks.append(Chunk(*where, tokens, prefix.pages, True, None, range(0)))
        largest = self._capacity.buckets[-1]
        while sum(len(chunk.tokens) for chunk in chunks) > largest:
            room, early = largest, []
            for index, chunk in enumerate(chunks):
                if size := min(len(chunk.tokens) - 1, room):
                    early.append(chunk._replace(tokens=chunk.tokens[:size], samples=False))
                    chunks[index] = chunk._replace(
                        start=chunk.start + size, tokens=chunk.tokens[size:]
                    )
                    room -= size
            self.forward.run([(Plan(tuple(early)),)], self._no_candidates)
        return chunks

    def _step(self, chunks: tuple[Chunk, ...], earlier: jax.Array) -> tuple[jax.Array, jax.Array]:
        self.forward.run([(Plan(chunks),)], earlier)
        size = bucket_for(sum(chunk.num_rows for chunk in chunks), self._row_buckets)
        return self._choose(chunks, size, Links.for_chunks(list(chunks)))

    def _choose(self, chunks: tuple[Chunk, ...], size: int, links: Links) -> Any:
        rows: Any = pack_rows(chunks, size, self._capacity, self._vocab_size)
        logits, rows = self.programs.run(
            ops.head, self.forward.ends, self.forward.activations, rows
        )
        return self.programs.run(
            best_candidates,
            ops.narrow(self.programs, logits, rows, links, self._setup.cut_search),
            rows,
            random=links.random,
            vocab_size=self._vocab_size,
            width=self._width,
            length=len(self._no_candidates),
        )


def best_candidates(
    logits: jax.Array,  # [rows, vocabulary]
    packed: jax.Array,
    *,
    random: bool,
    vocab_size: int,
    width: int,
    length: int,
) -> tuple[jax.Array, jax.Array]:  # [length] each: `width` tokens for each row, and their shares
    logits = ops.with_noise(logits, Rows.view(packed)) if random else logits
    scores, tokens = lax.top_k(logits[:, :vocab_size], width)
    pad = partial(jnp.pad, pad_width=(0, length - tokens.size))
    return pad(tokens.ravel()), pad(jnp.nan_to_num(jax.nn.softmax(scores)).ravel())
