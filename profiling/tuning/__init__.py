"""Searching for rewrites that make a pipeline faster and leave its data alone, and proving them as a patch.

`tuner` has the entry points, `tune` and `optimize`. They hand a Dataset to the `tfdata` package, and other libraries'
loaders to `loaders`. Both read through `reader`, compare `speeds` and `observations`, and describe what they find with
`changes`. Each fix says what to edit; the `patcher` tries that on the user's `source` while the search runs. `proof`
then runs the original and the patched text in fresh processes, and `conclusions` puts the outcome in the report.
"""
