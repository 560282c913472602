"""What takes the batches: a Keras model on one of its backends, or a wait that stands in for an accelerator."""
