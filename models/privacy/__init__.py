"""Differentially private training: sampling, noise, the ledger of steps, and what they cost."""
