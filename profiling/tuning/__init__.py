"""Searching for rewrites that make a pipeline faster and leave its data alone.

`tuner` has the entry points, `tune` and `optimize`. They hand a Dataset to the `tfdata` package and a Keras PyDataset
to `workers`. Both read through `reader`, compare timings with `speeds`, and describe what they find with `changes`.
"""
