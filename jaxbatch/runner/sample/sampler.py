"""Swapper the last layer's output into tokens, on the device."""

from collections.abc import Iterator
from itertools import chain
from typing import Any

import jax
import numpy as np

from jaxbatch.kernels.sampling import CutSearch
from jaxbatch.layers.axes import Axis
from jaxbatch.loader.sharding import block_shape
from jaxbatch.records import Capacity, Plan, Plans
from jaxbatch.runner.compilation import Flat, Programs
from jaxbatch.runner.input_batch import bucket_for, bucket_sizes
from jaxbatch.runner.sample import ops
from jaxbatch.runner.sample.metadata import pack_masks, pack_rows, scored_rows
from jaxbatch.runner.sample.ops import DeviceScores, Links
from jaxbatch.runner.sample.penalties import PenaltyTables, adjust, seat_rows, set_seat
from jaxbatch.runner.sampled import Draw, Drawn, Sampled

SCORE_ROWS = 64  # prompt tokens scored at a time, which bounds the memory of their logits
_USUAL_LOGPROBS = 20  # up to so many have a program of their own, however many are allowed


class Sampler:
    def __init__(
        self,
        programs: Programs,
        ends: Flat,
        capacity: Capacity,
        vocab_size: int,
        max_logprobs: int,
        processed_logprobs: bool,
        cut_search: CutSearch | None = None,
    ) -> None:
        self._run, self._mesh, self._ends = programs.run, programs.mesh, ends
        self._programs, self._capacity, max_num_seqs = programs, capacity, capacity.max_num_seqs
        self._buckets = bucket_sizes(capacity.max_rows, capacity.buckets[0])
        self._max_num_seqs, self._vocab_size = max_num_seqs, vocab_size
        most = min(max(max_logprobs, 1), vocab_size)
        self._top_sizes = (1, _USUAL_LOGPROBS, most) if most > _USUAL_LOGPROBS else (1, most)
        self._processed_logprobs, self._cut_search = processed_logprobs, cut_search
        self.allocate()

    def allocate(self) -> None:
        (part,) = block_shape((Axis("vocabulary", self._vocab_size),), self._mesh.sizes)
        self.last_tokens = self._mesh.zeros(np.zeros(self._max_num_seqs, np.int32))
        self.tables = jax.tree.map(self._mesh.zeros, PenaltyTables.empty(self._max_num_seqs, part))

    def free(self) -> None:
        for array in (self.last_tokens, *self.tables):
            array.delete()

    def sample(self, activations: jax.Array, plans: Plans) -> Sampled:
        """Queue the work for the plans whose output is in the last stage's `activations`."""
        sampling = [[chunk for chunk in plan.chunks if chunk.samples] for plan in plans]
        for replica, chunks in enumerate(sampling):
            for chunk in chunks:
                if chunk.history is not None and chunk.request.adjusts_logits:
                    self._set_seat({replica: chunk.seat}, seat_rows(chunk, self._vocab_size))
        owners = [np.arange(len(p.chunks)).repeat([c.num_rows for c in p.chunks]) for p in plans]
        rows = self.pack(plans, size := self.size_for(max(map(len, owners))))
        links, drawn = Links.for_chunks(everyone := list(chain(*sampling))), []
        if everyone:
            constrained = any(chunk.allowed is not None for chunk in everyone)
            masks = self._masks(plans, size) if constrained else None
            drawn.append(self.draw(activations, self._mesh.spread(rows[:, None]), links, masks))
        return Sampled(plans, rows, links, drawn, [owners], self._score_prompts(activations, plans))

    def size_for(self, num_rows: int) -> int:
        return bucket_for(num_rows, self._buckets)

    def pack(self, plans: Plans, size: int) -> np.ndarray:  # [replicas, size, fields of Rows]
        return np.array(
            [pack_rows(p.chunks, size, self._capacity, self._vocab_size) for p in plans]
        )

    def draw(self, activations: jax.Array, rows: Any, links: Links, masks: Any = None) -> Draw:
        """Queue the chain of programs, for `rows` that have been spread."""
        logits, rows = self._run(ops.head, self._ends, activations, rows)
        raw = logits
        if links.adjust:
            logits, self.tables = self._run(
                adjust, logits, rows, self.tables, self.last_tokens, donate=(2,)
            )
        if masks is not None:
            logits = self._run(ops.constrain, logits, masks, vocab_size=self._vocab_size)
        logits = ops.narrow(self._programs, logits, rows, links, self._cut_search)
        tokens, self.last_tokens = self._run(
            ops.draw, logits, rows, self.last_tokens, random=links.random
        )
        (local := tokens.addressable_data(0)).copy_to_host_async()
        scores = None
        if links.num_top is not None:
            reported = logits if self._processed_logprobs else raw
            num_top = self._top_size(links.num_top)
            scores = readable(self._run(ops.score, reported, tokens, num_top=num_top))
        return Draw((tokens, rows), local, scores)

    def warmup(self, activations: jax.Array) -> Iterator[Drawn]:
        """Run every program on padding alone, which changes no seat."""
        self._set_seat({}, PenaltyTables.empty(1, self._vocab_size))
        for num_top in self._top_sizes:
            self._score_block(activations, np.zeros((1, SCORE_ROWS, 2), np.int32), num_top)
        for size in self._buckets:
            for everything, num_top in zip((False, True, True), self._top_sizes):
                links = Links(everything, everything, everything, everything, num_top)
                rows = self._mesh.spread(self.pack((Plan(),), size)[:, None])
                masks = self._masks((Plan(),), size) if everything else None
                draw = self.draw(activations, rows, links, masks)
                yield jax.block_until_ready((draw.drawn, draw.scores))[0]

    def _masks(self, plans: Plans, size: int) -> Any:
        masks = [pack_masks(plan.chunks, size, self._vocab_size) for plan in plans]
        return self._mesh.spread(np.stack(masks)[:, None])

    def _top_size(self, num_top: int) -> int:
        return bucket_for(min(num_top, self._vocab_size), self._top_sizes)

    def _set_seat(self, seats: dict[int, int], rows: PenaltyTables) -> None:
        """`seats` is by replica."""
        each = [[[seats.get(r, self._max_num_seqs)]] for r in range(self._mesh.sizes.replica)]
        seat = self._mesh.spread(np.array(each, np.int32))
        rows = jax.tree.map(lambda row: self._mesh.spread(row[None, None]), rows)
        self.tables = self._run(set_seat, self.tables, seat, rows, donate=(0,))

    def _score_prompts(self, activations: jax.Array, plans: Plans) -> list[DeviceScores]:
        scored = [chunk for plan in plans for chunk in plan.chunks if chunk.scored]
        if not scored:
            return []
        num_top = self._top_size(max(c.request.params.prompt_logprobs or 0 for c in scored))
        by_replica = [scored_rows(plan.chunks) for plan in plans]
        num_blocks = -(-max(map(len, by_replica)) // SCORE_ROWS)
        pairs = np.zeros((len(plans), num_blocks * SCORE_ROWS, 2), np.int32)
        for padded, own in zip(pairs, by_replica):
            padded[: len(own)] = np.reshape(own, (-1, 2))
        blocks = np.split(pairs, num_blocks, axis=1)
        return [self._score_block(activations, block, num_top) for block in blocks]

    def _score_block(self, activations: jax.Array, pairs: np.ndarray, num_top: int) -> DeviceScores:
        block = self._mesh.spread(pairs[:, None])
        scores = self._run(ops.score_prompt, self._ends, activations, block, num_top=num_top)
        return readable(scores)


def readable(results: Any) -> Any:
    """Every device holds the results of all replicas, so any local block will do."""
    return jax.tree.map(lambda array: array.addressable_data(0), results)
