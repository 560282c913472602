"""Searching for rewrites that make a pipeline faster and leave its data alone, and proving them as a patch.

`tuner` has the entry points, `tune` and `optimize`. They run the one `search`, whose fixes come from the `tfdata`
package for a Dataset, and from `loaders` for other libraries. A fix is kept if `safety` finds no hazard in it, it wins
by `speeds`, and its `observations` agree with the original's; all reading goes through `reader`. Each fix says what to
edit, and the `patcher` tries that on the user's `source` while the search runs. `results` times the wins afresh, as
`changes`. `proof` then runs the original and the patched text in fresh processes, and `conclusions` completes the
report.
"""
