"""Rules that turn an op's inputs and output gradients into per-example gradients of one of its inputs.

A rule returns one of the `forms`. Importing its module adds it to the `registry`. Where several ways give the
same gradients, `timing` picks one.
"""

from dsource.models.tensorflow.rules import broadcast, convolution, gather, products, rearranging

__all__ = ["broadcast", "convolution", "gather", "products", "rearranging"]
