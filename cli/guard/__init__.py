"""Letting the user's code really run, while it changes none of their files and sends nothing.

`keeper` starts the command in a worker process, and cleans up after it however it ends. In that worker, `protection`
puts the strongest guard that the system allows around the user's code:

- `overlay` has the kernel lay a copy-on-write layer over the whole file system.
- Without that, `mirror` keeps copies of the files that the code changes. `seccomp` stops each call that names a file,
  and the `referee` sends it to the mirror or refuses it. `routes` does the same for Python's own functions.

The referee also stops each use of the network, which `network` allows only to loaders once training has begun. All that
is held back lies in the `scratch` folder, and `leftovers` says what that was and keeps the downloads.
"""
