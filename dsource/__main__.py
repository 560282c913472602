"""`python -m dsource`, which is what launchers such as torchrun can start."""

import importlib

# By name, since the command line is a layer above this one.
importlib.import_module("dsource.cli.main").run()
