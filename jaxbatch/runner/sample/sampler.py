"""Launches the sampler's programs, and keeps what they hold between steps."""

from collections.abc import Iterator
from typing import Any

import jax
import numpy as np

from jaxbatch.config import EngineConfig
from jaxbatch.layers.axes import Axis
from jaxbatch.loader.sharding import block_shape
from jaxbatch.records import Capacity, SamplingFlags, Step
from jaxbatch.runner.buckets import bucket_for, bucket_sizes
from jaxbatch.runner.compilation import Programs
from jaxbatch.runner.forward.forward_pass import ForwardPass
from jaxbatch.runner.pending import DeviceOutput
from jaxbatch.runner.sample import ops
from jaxbatch.runner.sample.penalties import PenaltyTables
from jaxbatch.runner.setup import SCORE_ROWS, Setup

_USUAL_LOGPROBS = 20  # up to so many have a program of their own, however many are allowed
_RANDOM, _TOP_P, _TOP_K, _ADJUST = map(int, SamplingFlags)
CUT_FLAGS = (0, _RANDOM, _RANDOM | _TOP_P, _RANDOM | _TOP_P | _TOP_K)


def sample_sizes(capacity: Capacity) -> tuple[int, ...]:
    """The numbers of sampled tokens that have programs."""
    return bucket_sizes(capacity.max_sampled, capacity.buckets[0])


class Sampler:
    def __init__(
        self, setup: Setup, config: EngineConfig, programs: Programs, forward: ForwardPass
    ) -> None:
        self._run, self._mesh, self._forward = programs.run, programs.mesh, forward
        self._num_rows, self._sizes = setup.capacity.max_num_seqs, sample_sizes(setup.capacity)
        self._vocab_size = vocab_size = setup.source.config.vocab_size
        most = min(max(config.most_logprobs(vocab_size), 1), vocab_size)
        self._top_sizes = (1, _USUAL_LOGPROBS, most) if most > _USUAL_LOGPROBS else (1, most)
        processed = config.logprobs_mode == "processed_logprobs"
        self._options = ops.SamplerOptions(
            vocab_size, setup.capacity.max_drafts, processed, setup.cut_search
        )
        self.allocate()

    def allocate(self) -> None:
        (part,) = block_shape((Axis("vocabulary", self._vocab_size),), self._mesh.sizes)
        self.last_tokens = self._mesh.zeros(np.zeros(self._num_rows, np.int32))
        self._penalties = jax.tree.map(self._mesh.zeros, PenaltyTables.empty(self._num_rows, part))
        self._no_masks: dict[int, jax.Array] = {}  # by size

    def free(self) -> None:
        for array in (self.last_tokens, *self._penalties, *self._no_masks.values()):
            array.delete()

    def program_flags(self, flags: int) -> int:
        """Those of the program that serves a step. To save programs, top-k comes with top-p."""
        return flags | _TOP_P if flags & _TOP_K else flags

    def sample(self, step: Step) -> DeviceOutput:
        """Queue the work for the micro-batches that the last stage has just run."""
        result, flags, scores = DeviceOutput(), 0, False
        for replica, output in enumerate(step):
            flags |= output.sampling_flags
            for chunk in output.chunks:
                scores |= bool(chunk.scored)
                if chunk.penalties:
                    own = PenaltyTables.one_row(chunk.penalties, self._vocab_size)
                    self._set_penalties({replica: chunk.row}, own)
        if count := max([output.num_sampled for output in step]):
            size, flags = bucket_for(count, self._sizes), self.program_flags(flags)
            masks = self._masks(step, size) if flags & _ADJUST else None
            result.tokens, logits = self._sample(size, flags, masks)
            if (num_top := max([output.num_logprobs for output in step])) >= 0:
                result.logprobs = self._logprobs(logits, result.tokens, size, num_top)
        if scores:
            result.prompt_logprobs = self._score_prompts(step)
        return result

    def warmup(self) -> Iterator[None]:
        """Run every program. The forward pass must have run on padding, so that no row changes."""
        self._set_penalties({}, PenaltyTables.empty(1, self._vocab_size))
        for num_top in self._top_sizes:
            self._score_block(np.zeros((1, SCORE_ROWS, 2), np.int32), num_top)
        variants = {self.program_flags(cuts | more) for cuts in CUT_FLAGS for more in (0, _ADJUST)}
        for size in self._sizes:
            for flags in sorted(variants):
                masks = self._masks((), size) if flags & _ADJUST else None
                tokens, logits = jax.block_until_ready(self._sample(size, flags, masks))
                yield
            jax.block_until_ready(
                [self._logprobs(logits, tokens, size, n) for n in self._top_sizes]
            )

    def _sample(self, size: int, flags: int, masks: Any) -> tuple[jax.Array, jax.Array]:
        forward, adjusts = self._forward, masks is not None
        tokens, self.last_tokens, penalties, logits = self._run(
            ops.sample,
            forward.ends,
            forward.activations,
            forward.sampling_metadata,
            self.last_tokens,
            self._penalties if adjusts else None,
            masks,
            donate=(3, 4),
            size=size,
            flags=flags,
            options=self._options,
        )
        self._penalties = penalties or self._penalties
        return tokens, logits

    def _logprobs(self, logits: jax.Array, tokens: jax.Array, size: int, num_top: int) -> jax.Array:
        return self._run(ops.logprobs, logits, tokens, size=size, num_top=self._top_size(num_top))

    def _masks(self, step: Step, size: int) -> Any:
        """A sampled token without a mask has no bit set."""
        shape = jax.ShapeDtypeStruct((size, -(-self._vocab_size // 8)), np.uint8)
        if all(chunk.allowed is None for output in step for chunk in output.chunks):
            if size not in self._no_masks:
                self._no_masks[size] = self._mesh.zeros(shape)
            return self._no_masks[size]
        masks = np.zeros((len(step), 1, *shape.shape), shape.dtype)
        for own, output in zip(masks[:, 0], step):
            end = len(output.decodes.rows)
            for chunk in output.chunks:
                end += chunk.num_sampled
                if chunk.allowed is not None:
                    own[end - chunk.num_sampled : end] = chunk.allowed
        return self._mesh.spread(masks)

    def _top_size(self, num_top: int) -> int:
        return bucket_for(min(num_top, self._vocab_size), self._top_sizes)

    def _set_penalties(self, rows: dict[int, int], new: PenaltyTables) -> None:
        """`rows` is by replica."""
        each = [[[rows.get(r, self._num_rows)]] for r in range(self._mesh.sizes.replica)]
        row = self._mesh.spread(np.array(each, np.int32))
        new = jax.tree.map(lambda table: self._mesh.spread(table[None, None]), new)
        self._penalties = self._run(PenaltyTables.with_row, self._penalties, row, new, donate=(0,))

    def _score_prompts(self, step: Step) -> list[jax.Array]:
        by_replica: list[list[tuple[int, int]]] = []
        for output in step:
            by_replica.append(own := [])
            first = len(output.decodes.rows)
            for chunk in output.chunks:
                following = [*chunk.tokens[1:], chunk.following]
                own += [
                    (first + at - chunk.start, following[at - chunk.start]) for at in chunk.scored
                ]
                first += len(chunk.tokens)
        num_blocks = -(-max(map(len, by_replica)) // SCORE_ROWS)
        pairs = np.zeros((len(step), num_blocks * SCORE_ROWS, 2), np.int32)
        for padded, own in zip(pairs, by_replica):
            padded[: len(own)] = np.reshape(own, (-1, 2))
        num_top = self._top_size(max(output.num_prompt_logprobs for output in step))
        return [self._score_block(block, num_top) for block in np.split(pairs, num_blocks, axis=1)]

    def _score_block(self, pairs: np.ndarray, num_top: int) -> jax.Array:
        forward, block = self._forward, self._mesh.spread(pairs[:, None])
        inputs = forward.ends, forward.activations, block
        return self._run(ops.prompt_logprobs, *inputs, num_top=num_top)
