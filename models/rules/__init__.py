"""Rules that turn an op's inputs and output gradients into per-example gradients of one of its inputs.

Importing a rule's module adds it to the registry.
"""

from dsource.models.rules import broadcast, convolution, depthwise, einsum, gather, matmul, slicing, views

__all__ = ["broadcast", "convolution", "depthwise", "einsum", "gather", "matmul", "slicing", "views"]
