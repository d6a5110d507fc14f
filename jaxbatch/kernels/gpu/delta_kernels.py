"""The bodies of the delta rule's three kernels. See `reference/kda.py` for the rule.

The rule never mixes a matrix's columns, so a thread block takes `COLUMNS` of one head's, and keeps
them in registers while it walks through a sequence.

A tile of tokens with keys K, values V and queries Q takes the matrix S in five products:

    errors = V - (K * decay since the tile began) @ S
    out = (Q * decay since the tile began) @ S + to_out @ errors
    S = decay over the tile * S + (K * decay until the tile ends).T @ (to_corrections @ errors)

`prepare_tile` computes all that does not depend on S, for every tile at once.
"""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxbatch.kernels.gpu import registers
from jaxbatch.kernels.gpu.instructions import AmpereCopies, Ref, TmaCopies, store
from jaxbatch.kernels.gpu.registers import RIGHT, TOTALS, spread
from jaxbatch.kernels.reference.kda import Update

COLUMNS, TILE_TOKENS = 64, 16
STAGES = 3  # tiles on their way to shared memory
# In both, eight lanes share a key's channels, so sums over those never leave a warp.
_MATRIX = plgpu.Layout.TILED(plgpu.Tiling(((8, 64), (8, 16), (4,))), (-4,), (-3, -2), -1)
_TILE = plgpu.Layout.TILED(plgpu.Tiling(((16, 16), (4, 16), (2,))), (-5,), (-3, -2), -1)
# For `COLUMNS` numbers at any address: it loads them one at a time.
_UNALIGNED = plgpu.Layout.TILED(plgpu.Tiling(((32,), (1,))), (plgpu.Replicated(4),), (-2,), -1)


class Walk(NamedTuple):
    """One sequence's work, in positions. Arrays outside a kernel, and scalars within it."""

    state: Any  # its index in the pool
    done: Any  # the stored matrix has taken in the tokens before this
    start: Any  # of the new tokens; those from `done` to here are pending
    num_tiles: Any  # of new tokens, which `delta_tiles` takes
    committed: Any  # where the matrix is stored
    end: Any  # `done` in a padding row
    first_token: Any  # in the flat run
    first_tile: Any  # among the prepared ones
    first_padding: Any  # the same in every row: the number of real tokens

    @classmethod
    def read(cls, walks: Ref, sequence: Any) -> "Walk":
        return cls._make(walks[sequence, field] for field in range(len(cls._fields)))


class Prepared(NamedTuple):
    """Each is [tiles, heads, ...]."""

    operands: Any  # [3 * TILE_TOKENS, dim] keys and queries as they read, then keys as they write
    to_corrections: Any  # [TILE_TOKENS, TILE_TOKENS] lower triangular
    to_out: Any  # the same
    decay: Any  # [dim] over the whole tile


def delta_tokens(
    walks: Ref,  # [sequences, fields of `Walk`]
    queries: Ref,  # [tokens, key heads, dim]
    update: Update,
    pending: Ref | None,  # this and the next two: see `DeltaState`
    num_committed: Ref,
    matrices: Ref,
    out: Ref,  # [tokens, heads, dim]
    aligned: Ref,  # [COLUMNS] in shared memory
) -> None:
    """A token at a time and in float32: whatever `delta_tiles` has left of a sequence."""
    sequence, head, columns = lax.axis_index("sequence"), lax.axis_index("head"), _own_columns()
    walk, (num_tokens, heads, dim) = Walk.read(walks, sequence), out.shape
    stored, shape = matrices.at[walk.state, head, :, columns], (dim, COLUMNS)

    def of_rows(ref: Ref) -> jax.Array:  # from [dim or 1]
        return _load(ref, _MATRIX.reduce(1))

    def advance(matrix: jax.Array, token: Update, values: Ref, position: Any) -> jax.Array:
        """`token` holds this head's refs, and `values` this block's columns of its values."""
        key = spread(of_rows(token.keys), shape, 0, _MATRIX)
        matrix *= spread(jnp.exp(of_rows(token.log_decays)), shape, 0, _MATRIX)
        value = _load(values, _MATRIX.reduce(0))
        correction = (value - (matrix * key).sum(0)) * token.rates[0]
        matrix += key * spread(correction, shape, 1, _MATRIX)
        pl.when(position + 1 == walk.committed)(partial(store, stored, matrix))
        return matrix

    def replay(position: Any, matrix: jax.Array) -> jax.Array:
        assert pending is not None
        joined = pending.at[walk.state, lax.rem(position, jnp.int32(pending.shape[1])), head]
        parts = (joined.at[pl.ds(part * dim, dim)] for part in range(3))
        token = Update._make([*parts, joined.at[pl.ds(3 * dim, 1)]])
        store(aligned, _load(token.values.at[columns], _UNALIGNED))
        return advance(matrix, token, aligned, position)

    def answer(position: Any, matrix: jax.Array) -> jax.Array:
        row = walk.first_token + position - walk.start
        own = [x.at[row, _shared_by(head, heads, x.shape[1])] for x in (queries, *update)]
        query, token = spread(of_rows(own[0]), shape, 0, _MATRIX), Update._make(own[1:])
        matrix = advance(matrix, token, token.values.at[columns], position)
        store(out.at[row, head, columns], (matrix * query).sum(0))
        return matrix

    tiled = walk.num_tiles * TILE_TOKENS

    @pl.when(walk.done + tiled < walk.end)
    def _() -> None:
        matrix = _zero_unless(walk.done + tiled > 0, _load(stored, _MATRIX), _MATRIX)
        if pending is not None:
            matrix = lax.fori_loop(walk.done, walk.start, replay, matrix)
        lax.fori_loop(walk.start + tiled, walk.end, answer, matrix)

    @pl.when((walk.done < walk.end) & (head == 0) & (lax.axis_index("columns") == 0))
    def record() -> None:
        num_committed[walk.state, 0] = walk.committed

    def clear(row: Any) -> Any:  # the sequences take turns at the padding
        store(out.at[row, head, columns], _filled(0, (COLUMNS,), _MATRIX.reduce(0)))
        return row + walks.shape[0]

    lax.while_loop(lambda row: row < num_tokens, clear, walk.first_padding + sequence)


def prepare_tile(
    first_tokens: Ref,  # [tiles] negative for one that is not used
    queries: Ref,
    update: Update,
    *outputs: Ref,  # `Prepared`
    staged: Ref,  # [3, TILE_TOKENS, dim] in shared memory
) -> None:
    """Decays are only ever multiplied, never divided, so they cannot overflow however steep."""
    tile, head, heads = lax.axis_index("tile"), lax.axis_index("head"), update.values.shape[1]
    out, first = Prepared._make(ref.at[tile, head] for ref in outputs), first_tokens[tile]
    wide, square = staged.shape[1:], (TILE_TOKENS, TILE_TOKENS)

    def of_tile(ref: Ref) -> jax.Array:
        own = ref.at[pl.ds(first, TILE_TOKENS), _shared_by(head, heads, ref.shape[1])]
        if ref.shape[2] == 1:
            return spread(_load(own.at[:, 0], _TILE.reduce(1)), wide, 0, _TILE)
        return _load(own, _TILE)

    def index(shape: tuple[int, ...], axis: int) -> jax.Array:
        return plgpu.broadcasted_iota(jnp.int32, shape, axis, layout=_TILE)

    def of_token(part: int, token: Any) -> jax.Array:
        return spread(_load(staged.at[part, token], _TILE.reduce(0)), wide, 1, _TILE)

    def combined(rows: jax.Array, factors: jax.Array) -> jax.Array:
        return spread((rows * spread(factors, square, 0, _TILE)).sum(0), square, 1, _TILE)

    def one_token(token: Any, carry: tuple[jax.Array, ...]) -> tuple[jax.Array, ...]:
        """Fills in a row of each square, by forward substitution. Later rows are still zero."""
        since, faded, to_corrections, to_out = carry  # `faded`: the keys, decayed up to this token
        key, query, decay = (of_token(part, token) for part in range(3))
        since = jnp.where(index(wide, 0) >= token, since * decay, since)
        faded = jnp.where(index(wide, 0) == token, key, faded * decay)
        is_own_row, own_error = index(square, 0) == token, index(square, 1) == token
        row = own_error.astype(jnp.float32) - combined(to_corrections, (faded * key).sum(1))
        row *= update.rates[first + token, head, 0]
        to_corrections = jnp.where(is_own_row, row, to_corrections)
        to_out = jnp.where(is_own_row, combined(to_corrections, (faded * query).sum(1)), to_out)
        return since, faded, to_corrections, to_out

    @pl.when(first >= 0)
    def _() -> None:
        inputs = of_tile(update.keys), of_tile(queries), jnp.exp(of_tile(update.log_decays))
        for part, rows in enumerate(inputs):
            store(staged.at[part], rows)
        zeros = _filled(0, square, _TILE)
        start = _filled(1, wide, _TILE), _filled(0, wide, _TILE), zeros, zeros
        since, faded, *squares = lax.fori_loop(jnp.int32(0), TILE_TOKENS, one_token, start)
        targets = [out.operands.at[_part(part)] for part in range(3)]
        results = inputs[0] * since, inputs[1] * since, faded, *squares
        for target, result in zip([*targets, out.to_corrections, out.to_out], results):
            store(target, result.astype(jnp.bfloat16))
        store(staged.at[0], since)
        store(out.decay, _load(staged.at[0, TILE_TOKENS - 1], _TILE.reduce(0)))


def delta_tiles(
    sequences: Ref,  # [n] those that may have tiles, then -1
    walks: Ref,
    prepared: Prepared,
    values: Ref,  # [tokens, heads, dim]
    matrices: Ref,
    out: Ref,
    ring: Ref,  # [STAGES, 3 * TILE_TOKENS, dim]
    barriers: Ref = None,  # from Hopper on
) -> None:
    """A tile at a time, on the tensor cores. Every product is transposed, so that the matrix is
    always the left operand or the total, and stays in the same threads."""
    sequence, head = sequences[lax.axis_index("entry")], lax.axis_index("head")
    walk, columns = Walk.read(walks, jnp.maximum(sequence, 0)), _own_columns()
    stored, shape = matrices.at[walk.state, head, :, columns], (COLUMNS, ring.shape[2])
    copies = AmpereCopies(STAGES, 1) if barriers is None else TmaCopies(barriers)

    def fetch(step: Any) -> None:
        stage = lax.rem(step, jnp.int32(STAGES))
        copy = prepared.operands.at[walk.first_tile + step, head], ring.at[stage]
        pl.when(step < walk.num_tiles)(partial(copies.start, [copy], stage))

    def tokens(ref: Ref, step: Any) -> Ref:
        return ref.at[pl.ds(walk.first_token + step * TILE_TOKENS, TILE_TOKENS), head, columns]

    def one_tile(step: Any, matrix: jax.Array) -> jax.Array:
        own = Prepared._make(ref.at[walk.first_tile + step, head] for ref in prepared)
        wanted = registers.load_transposed(tokens(values, step))
        decay = _load(own.decay, TOTALS.reduce(0))
        to_corrections, to_out = (_load(ref.transpose((1, 0)), RIGHT) for ref in own[1:3])
        stage = lax.rem(step, jnp.int32(STAGES))
        copies.wait(stage, step + STAGES <= walk.num_tiles)
        left, zeros = registers.as_left_operand(matrix), _filled(0, wanted.shape, TOTALS)
        keys, queries, written = (ring.at[stage, _part(part)] for part in range(3))
        answers, result = (
            plgpu.mma(zeros, left, plgpu.load(ref.transpose((1, 0)), layout=RIGHT))
            for ref in (keys, queries)
        )
        errors = registers.as_left_operand(wanted - answers)
        corrections = registers.as_left_operand(plgpu.mma(zeros, errors, to_corrections))
        matrix *= spread(decay, shape, 1, TOTALS)
        matrix = plgpu.mma(matrix, corrections, plgpu.load(written, layout=RIGHT))
        copies.release()
        fetch(step + STAGES)
        registers.store_transposed(tokens(out, step), plgpu.mma(result, errors, to_out))
        return matrix

    @pl.when((sequence >= 0) & (walk.num_tiles > 0))
    def _() -> None:
        for step in range(STAGES):
            fetch(jnp.int32(step))
        matrix = _zero_unless(walk.start > 0, registers.load_transposed(stored), TOTALS)
        matrix = lax.fori_loop(jnp.int32(0), walk.num_tiles, one_tile, matrix)
        registers.store_transposed(stored, matrix)


def _own_columns() -> Any:
    return pl.ds(pl.multiple_of(lax.axis_index("columns") * COLUMNS, COLUMNS), COLUMNS)


def _part(index: int) -> Any:
    return pl.ds(index * TILE_TOKENS, TILE_TOKENS)


def _shared_by(head: Any, heads: int, fewer: int) -> Any:
    """Which of `fewer` key heads serves a head."""
    return lax.div(head, jnp.int32(heads // fewer))


def _load(ref: Ref, layout: Any) -> jax.Array:
    """One number comes as a scalar."""
    return ref[0] if ref.shape == (1,) else plgpu.load(ref, layout=layout, optimized=False)


def _filled(value: float, shape: tuple[int, ...], layout: Any) -> jax.Array:
    return plgpu.layout_cast(jnp.full(shape, value, jnp.float32), layout)


def _zero_unless(condition: Any, matrix: jax.Array, layout: Any) -> jax.Array:
    """A new sequence ignores what its state holds, which may be NaN."""
    return jnp.where(spread(condition, matrix.shape, 0, layout), matrix, 0)
