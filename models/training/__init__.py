"""What `dsource train` does. Nothing here is public.

`launch` runs it, from `settings` to a result. `feeding` gives it batches, `devices` spreads it, `compiling` readies the
network, `reporting` shows each epoch and the result, and `checkpoints` keeps the run's folder. `run_data` encodes a
table for the network, and notices when the data is no longer what the run was trained on.

A `private_run` takes nothing from the data without noise. Its `private_study` chooses an encoding, through which the
`private_source` reads each example. `people` finds the unit of privacy, and `statement` says what was spent.
"""
