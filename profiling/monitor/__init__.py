"""Measuring the wait for data during real training.

The `callback` puts a `feed` between Keras and its data, which times each step into a `ledger`. Where steps are
queued, as by JAX or by PyTorch on a GPU, `overlap` leaves out the waiting during which the device still computes.
For a loop with no `fit`, `profiled_loader` makes a whole profile from the rounds of the rehearsal's `read_ahead`.
"""
