"""Measuring the wait for data inside a real `Model.fit`.

The `callback` puts a `feed` between Keras and its data, which times each step into a `ledger`. Where steps are
queued, as by JAX or by PyTorch on a GPU, `overlap` leaves out the waiting during which the device still computes.
"""
