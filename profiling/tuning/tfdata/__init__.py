"""Tuning a tf.data pipeline.

The pipeline is a `plan`, to which each of the `rewrites` makes proposals. `search` keeps those that win by `timing`
and pass `verify`; both read only `copies` of a plan. `results` times the wins afresh, for the report.
A proposal's `edits` are written only if `sharing` finds them sound for the other pipelines on the same lines. The
patched pipeline is read as a `subject`.
"""
