"""The tensor that knows it is sharded, and the ways into and out of it.

Vocabulary:
- A *shard* is a flat tensor's worth of values, of which each rank keeps one *slice*.
- The *whole* is all the slices, end to end.
- A *window* is the shape and strides through which a tensor looks at a shard.
- A *source* is what a tensor and its views share: a shard, until the values have to outlive a write to it.
- A shard's *home* is the larger buffer that holds its slice during a Trainer call. Without one it is *loose*.
"""

from lightning_zero.sharding import rules, tracing  # noqa: F401  (they give the tensor its operators)
