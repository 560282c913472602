"""The probe for tf.data.

`stand_in` makes a copy that runs like the second epoch. A trace of it becomes the `activity` of iterators, then
`stage_times`, then `costs`, with `causes` saying why each is slow. `report` groups those by the user's calls and adds
`advice`. `probe` is what the rest of dsource sees.
"""
