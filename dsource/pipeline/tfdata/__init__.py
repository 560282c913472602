"""The frontend for tf.data, and with its probe the only code that knows tf.data's private parts.

`hooks` tags each Dataset with its line as it is built. `stage` and `functions` read a Dataset as a graph, `rebuild`
makes one stage again with changes, and `copies` makes whole pipelines that are harmless to read. `guard` applies
those copies to pipelines that the user's own code reads. `loader` is what the rest of dsource sees. `untested`
tries all that on a newer TensorFlow, and has what remains if it fails.
"""
