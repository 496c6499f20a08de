"""The fast path: units of parameters, their gathers and their gradients."""
