"""What loaders and steps cannot tell of a library's trainer: how many epochs it has, and what it does now and then.

Each module has a `watch(patches, rehearsal)`, which takes effect once the script imports that library.
"""
