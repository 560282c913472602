"""The probes for loaders that run in Python.

`recording` samples the stacks of a loader's threads and worker processes, and `attribution` turns them into the time
of stages and lines. `probe` reports those for any iterable. `py_dataset`, `torch` and `grain` extend it with advice in
their library's terms, and `advice` has what holds for all of them.
"""
