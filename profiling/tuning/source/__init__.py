"""Editing the user's source, with LibCST. Nothing here imports a framework or writes a file, except `Patch.apply`.

A rewrite says what to edit as `operations`. A `draft` carries them out on each file's `document`: `chains` adds calls,
`moves` moves them, `arguments` changes what they are given, and `names` spells new code with the file's own imports.
A setting may be changed in a `configuration` file instead.
The draft's `patch` is the diff, and can be applied. `uses` finds where a function is used, and `callers`
whether all the pipelines that an edited line serves are known.
"""
