"""The probe for tf.data.

`stand_in` makes a copy that runs like the second epoch. A trace of it becomes `stage_times`, then `costs`, with
`causes` saying why each is slow. `report` groups those by the user's calls and adds `advice`,
which has `loading_calls` for libraries' loaders. `probe` joins them all.
"""
