"""Trees of draft tokens.

A tree is a tuple of parents. Node 0, the root, is a sequence's last known token, and `parents[i]`
is the parent of node i + 1. Nodes are numbered depth by depth, the likelier sibling first.
"""

from collections.abc import Sequence
from functools import lru_cache
from itertools import pairwise

Tree = tuple[int, ...]

MAX_DRAFTS = 31  # with the root, one for each bit of a mask


def full_tree(widths: Sequence[int]) -> Tree:
    """Each node at depth d has `widths[d]` children."""
    parents: list[int] = []
    level = range(1)
    for width in widths:
        first = len(parents) + 1
        parents += [node for node in level for _ in range(width)]
        level = range(first, len(parents) + 1)
    return tuple(parents)


@lru_cache(maxsize=1 << 12)
def paths(tree: Tree) -> list[tuple[int, ...]]:
    """For each node: the drafts from the root down to it, itself included."""
    found: list[tuple[int, ...]] = [()]
    for node, parent in enumerate(tree, 1):
        found.append((*found[parent], node))
    return found


@lru_cache(maxsize=1 << 12)
def levels(tree: Tree) -> list[range]:
    """The nodes at each depth, from the root's."""
    depths = [len(path) for path in paths(tree)]
    starts = [depths.index(depth) for depth in range(depths[-1] + 1)]
    return [range(*pair) for pair in pairwise([*starts, len(depths)])]


@lru_cache(maxsize=1 << 12)
def children(tree: Tree) -> list[list[int]]:
    nodes = range(len(tree) + 1)
    return [[node for node in nodes[1:] if tree[node - 1] == parent] for parent in nodes]


@lru_cache(maxsize=1 << 12)
def ranks(tree: Tree) -> list[int]:
    """For each draft: how many siblings come before it."""
    return [tree[:index].count(parent) for index, parent in enumerate(tree)]


@lru_cache(maxsize=1 << 12)
def masks(tree: Tree) -> list[int]:
    """For each node: bit d is set if the node d places before it is no ancestor."""
    return [
        sum(1 << (node - other) for other in range(1, node) if other not in path)
        for node, path in enumerate(paths(tree))
    ]


@lru_cache(maxsize=1 << 12)
def ancestors(tree: Tree) -> list[int]:
    """For each node: bit d is set if the node d + 1 places before it is an ancestor."""
    return [
        sum(1 << (node - other - 1) for other in (0, *path)[:-1])
        for node, path in enumerate(paths(tree))
    ]


def subtree(tree: Tree, kept: Sequence[int]) -> Tree:
    """The tree of only the drafts `kept`, which must ascend and include their ancestors."""
    numbers = {node: number for number, node in enumerate([0, *kept])}
    return tuple(numbers[tree[node - 1]] for node in kept)
