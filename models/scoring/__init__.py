"""Which examples matter: their loss and self-influence over a run of training.

`launch` runs the command. `checkpoints` finds or trains the weights, `reading` passes over the examples, `scorer`
measures each, and `table` ranks and reports them. The data is only looked at, and the model is left as it was.
"""
