"""`check`: the checks for data that is silently wrong, over evidence that is gathered once.

`evidence` opens each mode and reads two epochs of it, of which `epoch` keeps a hash and a few numbers for each example.
`pipeline` is what else a check may ask of a loader, and `tfdata` answers that for tf.data. Each file in `checks` yields
the outcomes in `registry`, and `checker` makes the report of them. `structural` runs the parts that read no data.
"""
