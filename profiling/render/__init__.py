"""Shows the records of `reports`, and needs no TensorFlow.

Each kind of record has a module with its wording and its terminal form. `page` fills `templates/` with the same
wording, and with what `charts` lays out.
"""
