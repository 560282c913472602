"""Per-example gradients on TensorFlow. Nothing here is public.

Planning reads the `traits` of the `network` from its graph, and picks the fastest of the `passes` that `rows` proves to
keep examples apart and `confirm` finds right on a synthetic `probe`. A pass gives each variable's gradients in a
compact form, by the `rules` for the `sites` where it is used; `rewrites` run some layers another way, so that the rules
apply. The `engine` reduces forms to gradients, norms or a clipped sum (`clipping`), in `chunks`. The `trainer` makes a
train step of that, with the secret `draws` if it is private. `sampled_step` traces a private one, which may bring
faster `kernels`.
"""
