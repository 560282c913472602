"""Per-example gradients on JAX. Nothing here is public.

The `network` is differentiated on one example, and `vmap` does that for a batch, so no example can touch another's
gradient. Where `sites` finds that a variable is only multiplied, convolved or looked up, its gradients stay in one of
the compact `forms`. A `plan` holds that for one shape of example, once the `probe` has found no layer that mixes
examples. The `engine` reduces forms to gradients, norms or a clipped sum, in chunks. A `step` makes an update of that
from `batches` padded to a few shapes, and the `trainer` has Keras' `fit` take it.
"""
