"""Differentially private training, on any backend.

The `model` has a `sampled_fit` take steps on batches from `sampling`, with the secret draws of `randomness` and its
`gaussian`. Each step is entered in the `ledger` first, and `accounting` says what the ledger costs. `settings` checks
the numbers involved, `callbacks` finds the places in `fit` where the ledger has to check the weights, and
`exact_metrics` keeps the logs from steering.

Whatever else is learnt from the data comes from noisy `statistics`: for a layer by `adapting`, and for raw data by an
`encoding`, whose `column_encoder` or `picture_encoder` reads each example by itself.
"""
