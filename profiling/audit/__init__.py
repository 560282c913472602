"""`check`: the checks for data that is silently wrong, over evidence that is gathered once.

`evidence` opens each mode and reads two epochs of it. `epoch` keeps a hash and a few numbers for each example, and
`sample` a bounded part of their values. `pipeline` is what else a check may ask of a loader: `tfdata` answers that for
tf.data, and `workers` tries the workers of Python loaders.

`labels`, `predictors`, `pixels`, `masks`, `near_copies` and `shared_noise` say what the values mean, and `lines` finds
the user's statement. Each file in `checks` yields the outcomes in `registry`, and `checker` makes the report of them.
`structural` runs the parts that read no data.
"""
