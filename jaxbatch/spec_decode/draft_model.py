"""Drafts with a small model, which samples with the same noise as the model that it drafts for."""

from collections.abc import Iterator
from itertools import count, takewhile
from operator import eq

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxbatch.kernels.sampling import CutSearch
from jaxbatch.layers.embedding import EmbeddingAndHead
from jaxbatch.records import NUM_SAMPLING_COLUMNS, Chunk, Draft, SamplingFlags, SchedulerOutput
from jaxbatch.runner.ahead_of_time import compile_ahead
from jaxbatch.runner.buckets import bucket_for
from jaxbatch.runner.compilation import Programs
from jaxbatch.runner.forward import vocabulary
from jaxbatch.runner.forward.forward_pass import ForwardPass
from jaxbatch.runner.sample import ops
from jaxbatch.runner.sample.metadata import SamplingMetadata
from jaxbatch.runner.sample.sampler import CUT_FLAGS, sample_sizes
from jaxbatch.runner.setup import Setup
from jaxbatch.scheduler.sequence import Sequence
from jaxbatch.spec_decode.drafter import Drafter
from jaxbatch.trees import Tree, levels, ranks


class DraftModel(Drafter):
    """Drafts with a small model, of which each replica has a copy on one local device."""

    def __init__(self, setups: list[Setup], vocab_size: int, width: int, cost: float) -> None:
        """`vocab_size` is the other model's, and `width` the most children that a node has."""
        self.cost = cost
        self._copies = [DraftRunner(setup, vocab_size, width) for setup in setups]

    def propose(self, wanted: list[tuple[Sequence, Tree]]) -> list[Draft]:
        queued = {
            copy: copy.draft([pair for pair in wanted if self._copy_for(pair[0]) is copy])
            for copy in self._copies
        }
        return [next(queued[self._copy_for(sequence)]) for sequence, _ in wanted]

    def behind(self, sequence: Sequence) -> int:
        return len(sequence.tokens) - self._copy_for(sequence).pages.computed(sequence)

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
            copy.rows.clear()

    def close(self) -> None:
        for copy in self._copies:
            copy.forward.close()

    def _copy_for(self, sequence: Sequence) -> "DraftRunner":
        assert sequence.table is not None
        return self._copies[sequence.table.replica]


class DraftRunner:
    """All sequences go down their trees together, a step for each depth. The tokens stay on the
    device until the last: a step finds them among the candidates of the step before."""

    def __init__(
        self, setup: Setup, vocab_size: int, width: int, programs: Programs | None = None
    ) -> None:
        self._setup, self.programs = setup, programs or Programs(setup.mesh)
        self.forward = ForwardPass(setup, self.programs)
        self.pages = DraftPages(setup.capacity.page_size)
        self.rows: dict[int, tuple[int, list[int]]] = {}  # on the device: sequence id, and cells
        self._vocab_size = min(vocab_size, setup.source.config.vocab_size)
        self._width, self._sizes = min(width, self._vocab_size), sample_sizes(setup.capacity)
        self._no_candidates = setup.mesh.zeros(np.zeros(self._sizes[-1] * self._width, np.int32))

    def draft(self, wanted: list[tuple[Sequence, Tree]]) -> Iterator[Draft]:
        """Launches the draft model's steps. Iterating over the result waits for them."""
        output, steps = self._catch_up([sequence for sequence, _ in wanted]), []
        chunks, candidates = dict(enumerate(output.chunks)), self._no_candidates
        needed = int(np.bitwise_or.reduce([0, *(s.request.sampling_flags for s, _ in wanted)]))
        flags = next(own for own in CUT_FLAGS if needed & CUT_FLAGS[-1] & ~own == 0)
        places: list[list[tuple[int, int]]] = [[] for _ in wanted]  # by draft: step and index
        for depth in count(1):
            if not chunks:
                break
            self.forward.run([(output,)], candidates)
            candidates = self._choose(bucket_for(output.num_sampled, self._sizes), flags)
            steps.append(candidates)
            first, deeper = 0, {}
            for number, chunk in chunks.items():
                (sequence, tree), own = wanted[number], places[number]
                above, level, *below = levels(tree)[depth - 1 :]
                for node in level:
                    index = (first + tree[node - 1] - above.start) * self._width
                    own.append((depth - 1, index + ranks(tree)[node - 1]))
                first += len(above)
                if below:
                    self.pages.overwrite(sequence, level.stop - 1)
                    deeper[number] = chunk._replace(
                        start=len(sequence.tokens) - 1 + level.start,
                        tokens=[~own[node - 1][1] for node in level],  # see `StepInputs.tokens`
                        tree=tree[: level.stop - 1],
                    )
            chunks, output = deeper, SchedulerOutput(chunks=list(deeper.values()))

        def read() -> Iterator[Draft]:
            found = jax.device_get(steps)
            for (_, tree), own in zip(wanted, places):
                yield Draft(tree, tuple(found[step].item(index) for step, index in own))

        return read()

    def warmup(self) -> Iterator[None]:
        sizes = self._vocab_size, self._width
        yield from compile_ahead(
            self._setup, self.programs, lambda own: DraftRunner(own.setup, *sizes, own)._run_all()
        )
        yield from self._run_all()

    def _run_all(self) -> Iterator[None]:
        yield from self.forward.warmup(self._no_candidates)
        for size in self._sizes:
            for flags in CUT_FLAGS:
                jax.block_until_ready(self._choose(size, flags))
                yield

    def _catch_up(self, sequences: list[Sequence]) -> SchedulerOutput:
        """Runs known tokens until the rest fit in one step, and returns that step."""
        chunks = []
        for sequence in sequences:
            self.pages.fill(sequence, start := self.pages.computed(sequence))
            chunks.append(Chunk(sequence.id, sequence.row, start, sequence.tokens[start:]))
        cells = [cell for sequence in sequences for cell in self._changed_cells(sequence)]
        updates = np.array(cells, np.int32).reshape(-1, 3)
        largest = self._setup.capacity.buckets[-1]
        while sum(len(chunk.tokens) for chunk in chunks) > largest:
            room, early = largest, SchedulerOutput(updates=updates)
            for index, chunk in enumerate(chunks):
                if size := min(len(chunk.tokens) - 1, room):
                    early.chunks.append(chunk._replace(tokens=chunk.tokens[:size], samples=False))
                    rest = chunk.tokens[size:]
                    chunks[index] = chunk._replace(start=chunk.start + size, tokens=rest)
                    room -= size
            self.forward.run([(early,)], self._no_candidates)
            updates = updates[:0]
        return SchedulerOutput(chunks=chunks, updates=updates)

    def _changed_cells(self, sequence: Sequence) -> list[tuple[int, int, int]]:
        """The draft model skips steps and so misses updates. It finds the changed cells itself."""
        owner, old = self.rows.get(sequence.row, (None, []))
        columns = old[:NUM_SAMPLING_COLUMNS]
        if owner != sequence.id:
            columns = list(sequence.request.sampling_columns(sequence.index))
        self.rows[sequence.row] = sequence.id, (new := columns + sequence.pages)
        first = len(old) if new[: len(old)] == old else 0
        return [(sequence.row, column, new[column]) for column in range(first, len(new))]

    def _choose(self, size: int, flags: int) -> jax.Array:
        forward = self.forward
        return self.programs.run(
            best_candidates,
            forward.ends,
            forward.activations,
            forward.sampling_metadata,
            size=size,
            flags=flags,
            search=self._setup.cut_search,
            vocab_size=self._vocab_size,
            width=self._width,
        )


def best_candidates(
    ends: EmbeddingAndHead,
    activations: jax.Array,  # [largest bucket, *boundary]
    packed: jax.Array,  # [most sampled, fields of SamplingMetadata]
    *,
    size: int,
    flags: int,
    search: CutSearch | None,
    vocab_size: int,
    width: int,
) -> jax.Array:  # [most sampled * width] so many tokens for each, the likeliest first
    metadata = SamplingMetadata.view(packed[:size])
    logits = vocabulary.logits(ends, activations, metadata.token_index)
    logits = ops.narrow(logits, metadata, flags, search)
    logits = ops.with_noise(logits, metadata) if flags & SamplingFlags.RANDOM else logits
    tokens = lax.top_k(logits[:, :vocab_size], width)[1]
    return jnp.pad(tokens.ravel(), (0, (len(packed) - size) * width))


class DraftPages:
    """A sequence has the same page numbers in both models' pools, so one reservation covers both.

    But the draft model runs only while it pays, and its pages are never moved. So it checks what
    they hold, and computes the rest: after a pause, a fork, a KV transfer or a swap.
    """

    def __init__(self, page_size: int) -> None:
        self._size = page_size
        self._contents: dict[int, tuple[bytes, list[int]]] = {}  # all that is before, and its own

    def computed(self, sequence: Sequence) -> int:
        """The leading tokens that are in the pool. Never the last, whose logits are needed."""
        count = 0
        for index in range(-(-len(sequence.tokens) // self._size)):
            found = self._contents.get(sequence.pages[index])
            if found != (wanted := self._content(sequence, index)):
                if found and found[0] == wanted[0]:
                    count += sum(takewhile(bool, map(eq, found[1], wanted[1])))
                break
            count += len(wanted[1])
        return min(count, len(sequence.tokens) - 1)

    def fill(self, sequence: Sequence, start: int) -> None:
        """The tokens from `start` on are about to be computed."""
        for index in range(start // self._size, -(-len(sequence.tokens) // self._size)):
            self._contents[sequence.pages[index]] = self._content(sequence, index)

    def overwrite(self, sequence: Sequence, num_drafts: int) -> None:
        """Drafts are about to be computed, behind the tokens."""
        first, end = (-(-(len(sequence.tokens) + more) // self._size) for more in (0, num_drafts))
        for page in sequence.pages[first:end]:
            self._contents.pop(page, None)

    def clear(self) -> None:
        self._contents.clear()

    def _content(self, sequence: Sequence, index: int) -> tuple[bytes, list[int]]:
        before = sequence.digest(index - 1, self._size) if index else b""
        return before, sequence.tokens[index * self._size : (index + 1) * self._size]
