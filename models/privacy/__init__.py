"""Differentially private training, on any backend.

The `model` has a `sampled_fit` take steps on batches from `sampling`, with the secret draws of `randomness`. Each step
is entered in the `ledger` first, and `accounting` says what the ledger costs. `settings` checks the numbers involved,
and `callbacks` finds the places in `fit` where the ledger has to check the weights.
"""
