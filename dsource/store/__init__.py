"""Prepared data: each example is read once, and kept in arrays on the disk that are mapped into memory.

`preparing` takes the `readings` of a target's modes into a `draft`, and puts that in place. `repeatable` refuses data
that is random, at the line that `calls` finds, and `origin` notes the files that it came from. `format` says what lies
on the disk, and `writing` appends to it. `sources.stored` opens a store as a source, and `forecast` tells
`profile` what one would gain.
"""
