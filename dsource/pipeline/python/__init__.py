"""The frontend for data that Python yields: lists, generators, a Keras PyDataset or any other iterable."""
