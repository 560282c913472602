"""Which examples have wrong labels, or matter most: their loss and self-influence.

`launch` runs the command, `reading` passes over the examples, and `table` ranks and reports them. In
`with_network`, `checkpoints` finds or trains the weights and `scorer` measures each example. With no network,
`held_out` keeps the examples in memory, `features` or a `pretrained` model describes them and `classifier` predicts
each from the others. The data is only looked at, and a model is left as it was.
"""
