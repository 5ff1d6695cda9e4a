"""The state that a forward reads and returns.

Axis letters, here and everywhere: B rows, T new tokens, S positions a row can reach, D model width, V vocabulary,
H query heads, G key-value heads, C head size, P pages in the pool, W pages in a row's table, K draft length.
"""

from dataclasses import dataclass, field, replace

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, Bool, Float, Int

PAGE = 16  # positions in a page


def pages_for(positions: int) -> int:
    return -(-positions // PAGE)


@dataclass(frozen=True)
class PoolSpec:
    """The keys and values of the attention layers that are alike."""

    name: str
    layers: int
    kv_heads: int
    key_size: int
    value_size: int  # 0 in latent attention, whose values are part of its keys
    window: int = 0  # no layer of the pool sees more positions than this; 0 is no limit


@dataclass(frozen=True)
class StateSpec:
    """What an architecture keeps between forwards."""

    pools: tuple[PoolSpec, ...]
    # For each recurrent array: its name, the number of layers that have one, and its shape for one row and layer.
    recurrent: tuple[tuple[str, int, tuple[int, ...]], ...] = ()
    rewrites: int = 0  # a forward also writes the pools at so many positions before its first token

    @property
    def window(self) -> int:
        """The longest window of a pool that has one, or 0."""
        return max((pool.window for pool in self.pools), default=0)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Cache:
    """The large arrays, shared by all rows. The order of the values inside a page is the back end's own.

    A recurrent array is a ring: the state after `n` tokens is entry `n % ring`, and is zero, whatever the entry
    holds, when `n` is 0. A forward of fewer than `ring` tokens writes an entry for each of them, so that moving a
    length back undoes it, as it does for attention. A longer forward need only write the entry of its last token.
    """

    keys: dict[str, Float[Array, "layers G P PAGE Ck"]]  # by pool
    values: dict[str, Float[Array, "layers G P PAGE Cv"]]
    recurrent: dict[str, Float[Array, "layers slots ring ..."]]

    @staticmethod
    def empty(
        spec: StateSpec, pages: int, slots: int, dtype: DTypeLike, ring: int = 1, window_pages: int = 0
    ) -> "Cache":
        """Each pool has `pages`, but one with a window has `window_pages` if they are given."""

        def zeros(pool: PoolSpec, size: int) -> Array:
            count = window_pages if pool.window and window_pages else pages
            return jnp.zeros((pool.layers, pool.kv_heads, count, PAGE, size), dtype)

        keys = {pool.name: zeros(pool, pool.key_size) for pool in spec.pools}
        values = {pool.name: zeros(pool, pool.value_size) for pool in spec.pools}
        recurrent = {name: jnp.zeros((n, slots, ring, *row), jnp.float32) for name, n, row in spec.recurrent}
        return Cache(keys, values, recurrent)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class State:
    """A batch of rows over a cache. Position `p` of row `b` lives in page `table[b, p // PAGE]`."""

    cache: Cache
    table: Int[Array, "B W"]
    slots: Int[Array, "B"]  # each row's place in the recurrent arrays
    lengths: Int[Array, "B"]
    own_tables: dict[str, Int[Array, "B W"]] = field(default_factory=dict)  # of the pools that do not use `table`
    # On a mesh, the rows and the cache are each cut into so many parts, and pages and slots count within a row's part.
    replicas: int = field(default=1, metadata={"static": True})

    @staticmethod
    def empty(spec: StateSpec, rows: int, capacity: int, dtype: DTypeLike = jnp.float32, ring: int = 1) -> "State":
        """Rows that each own pages for `capacity` positions."""
        width = pages_for(capacity)
        return State(
            cache=Cache.empty(spec, rows * width, rows, dtype, ring),
            table=jnp.arange(rows * width, dtype=jnp.int32).reshape(rows, width),
            slots=jnp.arange(rows, dtype=jnp.int32),
            lengths=jnp.zeros(rows, jnp.int32),
        )

    def table_of(self, pool: str) -> Int[Array, "B W"]:
        """The page table of a pool. Its entries for the positions before a row's window may be anything."""
        return self.own_tables.get(pool, self.table)

    def with_pool(self, pool: str, keys: Array, values: Array) -> "State":
        cache = replace(self.cache, keys=self.cache.keys | {pool: keys}, values=self.cache.values | {pool: values})
        return replace(self, cache=cache)

    def widened(self, capacity: int) -> "State":
        """For rows that own their pages, as `empty` gives them: the same rows with room for `capacity` positions."""
        rows, width = self.table.shape
        more = max(0, pages_for(capacity) - width)
        keys, values = jax.tree.map(
            lambda pool: jnp.pad(pool, [(0, 0), (0, 0), (0, rows * more), (0, 0), (0, 0)]),
            (self.cache.keys, self.cache.values),
        )
        added = rows * width + jnp.arange(rows * more, dtype=jnp.int32).reshape(rows, more)
        return replace(self, cache=replace(self.cache, keys=keys, values=values), table=jnp.hstack([self.table, added]))

    def positions(self, tokens: int) -> Int[Array, "B T"]:
        """Where the next `tokens` tokens of each row go."""
        return self.lengths[:, None] + jnp.arange(tokens, dtype=jnp.int32)

    def advanced(self, counts: Int[Array, "B"]) -> "State":
        return replace(self, lengths=self.lengths + counts)


def live_mask(counts: Int[Array, "B"], tokens: int) -> Bool[Array, "B T"]:
    """True for each row's first `counts` tokens. The rest are padding: no token id stands for it."""
    return jnp.arange(tokens) < counts[:, None]
