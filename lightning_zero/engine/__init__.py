"""The fast path: what makes sharded tensors quick during a Trainer call.

Vocabulary:
- A *unit* is a group of parameters that are gathered, reduced and updated together.
- A *slab* is one flat buffer with this rank's slices of a unit's weights, gradients or optimizer state.
- A *pass* is one forward or backward run over the model.
"""
