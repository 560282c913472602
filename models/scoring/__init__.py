"""Which examples matter: their loss and self-influence over a run of training."""
