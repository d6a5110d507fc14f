"""The device's half of the persistent batch, and the one array that each step uploads to it."""

from collections.abc import Sequence
from functools import cache
from itertools import accumulate, chain, pairwise
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxbatch.kernels.attention import RaggedBatch
from jaxbatch.records import (
    ADAPTER_COLUMN,
    NUM_SAMPLING_COLUMNS,
    Capacity,
    Chunk,
    SchedulerOutput,
    Step,
)
from jaxbatch.runner.compilation import Programs
from jaxbatch.trees import ancestors, masks, paths

_SPARE_UPDATES = 64  # that a step carries, beside one for each token
_MOST_UPDATES = 2048  # of any one launch
NUM_SAMPLED_FIELDS = 5  # the first fields of `SamplingMetadata`


class Tables(NamedTuple):
    """A row for each running sequence. A step is sent only the cells that have changed."""

    sampling: Any  # [rows, sampling columns]
    block_table: Any  # [rows, pages]
    # [rows, pages] if layers keep only their window. Behind it are stale pages, which are masked.
    window_table: Any = None
    adapters: Any = None  # [rows, 1] with LoRA: the slot of the row's adapter, or -1

    def updated(self, updates: jax.Array) -> "Tables":
        """Within a program. See `SchedulerOutput.updates`; a row past the last is padding."""
        rows, columns, values = updates.T
        first, end = NUM_SAMPLING_COLUMNS, self.block_table.shape[1]
        pages, window_table = jnp.where(columns < first, end, columns - first), self.window_table
        if (adapters := self.adapters) is not None:
            adapters = adapters.at[rows, 1 - (columns == ADAPTER_COLUMN)].set(values, mode="drop")
        if window_table is not None:
            window_pages = jnp.where(columns < 0, ~columns, end)
            window_table = window_table.at[rows, window_pages].set(values, mode="drop")
            columns = jnp.where(columns < 0, first, columns)
        return Tables(
            self.sampling.at[rows, columns].set(values, mode="drop"),
            self.block_table.at[rows, pages].set(values, mode="drop"),
            window_table,
            adapters,
        )


class BatchShape(NamedTuple):
    """What tells one program of the forward pass from another."""

    capacity: Capacity
    tokens: int  # a bucket
    num_parts: int = 1  # 2: one half's all-reduces can overlap the other half's products

    @property
    def num_updates(self) -> int:
        return min(self.tokens + _SPARE_UPDATES, _MOST_UPDATES)


class StepInputs(NamedTuple):
    """Views of a stage's upload, NumPy's on the host and JAX's on the device."""

    # [tokens] Those that enter the first stage, since all stages hold a part of the embedding.
    # ~i stands for entry i of the tokens that the device has sampled last.
    tokens: Any
    tree_mask: Any  # [tokens], or [0] if drafts never branch
    rows: Any  # [sequences]
    query_lens: Any  # [sequences] 0 in padding
    context_lens: Any  # [sequences]
    committed_lens: Any  # [sequences] without the speculative tokens; [0] without recurrent state
    updates: Any  # [updates, 3]
    sampled: Any  # [fields, sampled] of the last stage, since all hold a part of the LM head

    @classmethod
    def view(cls, packed: Any, shape: BatchShape) -> "StepInputs":
        return cls._view(packed, _layout(shape)[0])

    @classmethod
    def _view(cls, packed: Any, fields: list[slice]) -> "StepInputs":
        *flat, updates, sampled = [packed[field] for field in fields]
        return cls._make([*flat, updates.reshape(-1, 3), sampled.reshape(NUM_SAMPLED_FIELDS, -1)])

    def split(self, block_table: jax.Array, num_parts: int) -> list[RaggedBatch]:
        """Into batches of equal size, each as if the later ones were not there yet.

        Only prefill is split, so there are no drafts in the parts.
        """
        if num_parts == 1:
            mask = self.tree_mask if len(self.tree_mask) else None
            return [RaggedBatch(self.query_lens, self.context_lens, block_table, mask, self.rows)]
        size, ends, parts = len(self.tokens) // num_parts, self.query_lens.cumsum(), []
        for first in range(0, len(self.tokens), size):
            part_ends = ends.clip(first, first + size)
            lens = part_ends - (ends - self.query_lens).clip(first, first + size)
            contexts = (self.context_lens - (ends - part_ends)) * (lens > 0)
            parts.append(RaggedBatch(lens, contexts, block_table, None, self.rows))
        return parts


class InputBatch:
    def __init__(self, programs: Programs, capacity: Capacity) -> None:
        self._run, self._mesh, self._capacity = programs.run, programs.mesh, capacity
        self._packers: dict[tuple[int, int, int], Packer] = {}
        self.allocate()

    def allocate(self) -> None:
        capacity = self._capacity
        pages = min(-(-capacity.max_model_len // capacity.page_size), capacity.num_pages)

        def table(width: int) -> jax.Array:
            return self._mesh.zeros(jax.ShapeDtypeStruct((capacity.max_num_seqs, width), np.int32))

        optional = (
            table(pages) if capacity.window else None,
            table(1) if capacity.max_loras else None,
        )
        self.tables = Tables(table(NUM_SAMPLING_COLUMNS), table(pages), *optional)

    def free(self) -> None:
        for array in jax.tree.leaves(self.tables):
            array.delete()

    def upload(self, stages: Sequence[Step], shape: BatchShape) -> Any:
        """The argument of the forward pass. If more cells have changed than it has room for, as
        when a long prompt gets its pages, the others are written first."""
        most = max([len(output.updates) for step in stages for output in step])
        for first in range(shape.num_updates, most, _MOST_UPDATES):
            self.write([[o.updates[first:][:_MOST_UPDATES] for o in step] for step in stages])
        return self.pack(stages, shape)

    def pack(self, stages: Sequence[Step], shape: BatchShape) -> Any:
        """As `upload`, but it leaves out the changed cells for which it has no room."""
        if (key := (shape.tokens, len(stages[0]), len(stages))) not in self._packers:
            self._packers[key] = Packer(shape, *key[1:])
        return self._mesh.spread(self._packers[key].pack(stages))

    def write(self, updates: list[list[np.ndarray]]) -> None:
        """By stage and replica."""
        padding = self._capacity.max_num_seqs
        packed = np.full((*self._mesh.sizes[:2], _MOST_UPDATES, 3), padding, np.int32)
        for stage, by_replica in enumerate(updates):
            for replica, own in enumerate(by_replica):
                packed[replica, stage, : len(own)] = own
        self.tables = self._run(Tables.updated, self.tables, self._mesh.spread(packed), donate=(0,))


class Packer:
    """Makes the uploads of one shape. It keeps an array and its views, and hands out copies."""

    def __init__(self, shape: BatchShape, num_replicas: int, num_stages: int) -> None:
        fields, self._blank = _layout(shape)
        self._packed = np.empty((num_replicas, num_stages, len(self._blank)), np.int32)
        self._views = [[StepInputs._view(lane, fields) for lane in own] for own in self._packed]

    def pack(self, stages: Sequence[Step]) -> np.ndarray:  # [replicas, stages, numbers]
        self._packed[...] = self._blank
        for views, outputs in zip(self._views, zip(*stages)):
            _fill_tokens(first := views[0], outputs[0])
            _fill_sampled(first.sampled, outputs[-1])
            for inputs, output in zip(views, outputs):
                if inputs is not first:
                    inputs.tokens[:], inputs.sampled[:] = first.tokens, first.sampled
                _fill_sequences(inputs, output)
        return self._packed.copy()


@cache
def _layout(shape: BatchShape) -> tuple[list[slice], np.ndarray]:
    """Where each field of `StepInputs` lies, and an upload that is all padding."""
    capacity, tokens, _ = shape
    sequences, sampled = min(tokens, capacity.max_num_seqs), min(tokens, capacity.max_sampled)
    sizes = [
        tokens,
        tokens * capacity.branching,
        *[sequences] * 3,
        sequences * capacity.is_recurrent,
    ]
    sizes += [3 * shape.num_updates, NUM_SAMPLED_FIELDS * sampled]
    fields = [slice(*pair) for pair in pairwise(accumulate(sizes, initial=0))]
    view = StepInputs._view(blank := np.zeros(sum(sizes), np.int32), fields)
    view.updates[:, 0] = view.sampled[0] = capacity.max_num_seqs
    view.sampled[1], view.sampled[4] = np.arange(sampled), -1
    return fields, blank


def _fill_tokens(inputs: StepInputs, output: SchedulerOutput) -> None:
    inputs.tokens[: (end := len(output.decodes.rows))] = output.decodes.tokens
    if output.chunks:
        rest = [*chain.from_iterable([chunk.tokens for chunk in output.chunks])]
        inputs.tokens[end : end + len(rest)] = rest


def _fill_sequences(inputs: StepInputs, output: SchedulerOutput) -> None:
    count, ends = len(output.decodes.rows), output.decodes.lengths
    inputs.rows[:count], inputs.query_lens[:count] = output.decodes.rows, 1
    inputs.context_lens[:count] = ends
    if is_recurrent := len(inputs.committed_lens):
        inputs.committed_lens[:count] = ends
    if num_updates := min(len(output.updates), len(inputs.updates)):
        inputs.updates[:num_updates] = output.updates[:num_updates]
    end = count
    for index, chunk in enumerate(output.chunks, count):
        length, end = chunk.start + len(chunk.tokens), end + len(chunk.tokens)
        inputs.rows[index], inputs.query_lens[index] = chunk.row, len(chunk.tokens)
        inputs.context_lens[index] = length
        if is_recurrent:
            inputs.committed_lens[index] = length - chunk.num_speculative
        if chunk.tree and len(inputs.tree_mask):
            inputs.tree_mask[end - chunk.num_sampled : end] = masks(chunk.tree)[
                -chunk.num_sampled :
            ]


def _fill_sampled(sampled: np.ndarray, output: SchedulerOutput) -> None:
    count = end = len(output.decodes.rows)
    sampled[0, :count], sampled[2, :count] = output.decodes.rows, output.decodes.lengths
    rest: list[tuple[int, ...]] = []
    for chunk in output.chunks:
        end += len(chunk.tokens)
        rest += _sampled_in(chunk, end) if chunk.samples else ()
    if rest:
        sampled.T[count : count + len(rest)] = rest


def _sampled_in(chunk: Chunk, end: int) -> list[tuple[int, ...]]:
    """`end` is that of the chunk's tokens in the micro-batch. A draft model's chunk holds only the
    last nodes of its tree."""
    tree, length = chunk.tree, chunk.start + len(chunk.tokens)
    if not tree:
        return [(chunk.row, end - 1, length, 0, -1)]
    return [
        (
            chunk.row,
            end - 1 - len(tree) + node,
            length - len(tree) + len(paths(tree)[node]),
            ancestors(tree)[node],
            chunk.tokens[node - len(tree) - 1] if node else -1,
        )
        for node in range(len(tree) + 1)[-chunk.num_sampled :]
    ]
