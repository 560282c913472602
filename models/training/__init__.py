"""What `dsource train` does. Nothing here is public.

`launch` runs it, from `settings` to a result. `feeding` gives it batches, `devices` spreads it, `compiling` readies the
network, `reporting` shows each epoch and the result, and `checkpoints` keeps the run's folder. `run_data` encodes a
table for the network, and notices when the data is no longer what the run was trained on.
"""
