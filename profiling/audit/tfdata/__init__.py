"""tf.data's answers to what a check may ask of a `Pipeline`.

`graph` reads no data. `buffers` makes a copy whose caches and buffers fit in the memory and time allowed, and
`experiments` reads parts and variants of that copy.
"""
