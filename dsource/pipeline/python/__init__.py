"""The frontend for data that Python yields, on which those for PyTorch and Grain are built.

`batches` makes any such data iterable once for each epoch. `loader` reads lists, generators and other iterables as a
graph, and `py_dataset` Keras' loaders. Each `stage` knows its code, so that the `stacks` of the threads and worker
processes tell which stage is running, and on which line.
"""
