"""The machinery behind per-example gradients. Nothing here is public.

`planning` picks one of the `passes`, which turn a batch into a form of gradients for each variable (see
`dsource.models.rules`). `core` reduces those to gradients, norms or a clipped sum, in `chunks`.
"""
