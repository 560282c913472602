"""Tuning the loaders that run Python: their threads, processes and buffers.

`knobs` says what each library must provide, and `torch`, `grain` and `py_dataset` do. `search` turns the knobs.
`torch_workers` probes a DataLoader's code in real workers.
"""
