"""Tuning a tf.data pipeline.

The pipeline is a `plan`, to which each of the `rewrites` makes proposals. `search` keeps those that have no `hazards`,
win by `timing` and pass `verify`; all of these read only `copies` of a plan, and see its Python code as `callbacks`.
A proposal's `edits` are written only if `sharing` finds them sound for the other pipelines on the same lines. The
patched pipeline is read as a `subject`.
"""
