"""The one table of what each kind of stage does to length, order, randomness and state.

A frontend gives its stages these kinds where they fit, and these names for their arguments: `count`, `batch_size`,
`drop_remainder`, `buffer_size`, `num_shards`, `index`, `filename`, `reshuffle_each_iteration` and
`stop_on_empty_dataset`.
"""

import enum
from dataclasses import dataclass


class Yields(enum.Enum):
    """How many elements a stage gives for those that it reads."""

    SOURCE = enum.auto()  # it reads no other stage
    AS_MANY = enum.auto()
    BATCHES = enum.auto()
    FIRST = enum.auto()
    ALL_BUT_FIRST = enum.auto()
    EVERY_NTH = enum.auto()
    REPEATS = enum.auto()
    SHORTEST = enum.auto()  # of its inputs
    ALL_INPUTS = enum.auto()
    MIXTURE = enum.auto()  # its first input chooses among the others
    SOME = enum.auto()
    UNTIL = enum.auto()  # a test fails
    PARTS = enum.auto()  # any number for each input element
    GROUPS = enum.auto()
    UNKNOWN = enum.auto()


class Holds(enum.Enum):
    """What a stage keeps while it runs."""

    NOTHING = enum.auto()
    BUFFER = enum.auto()  # some elements, for a while
    STORE = enum.auto()  # all elements, to replay them in later epochs
    SUMMARY = enum.auto()  # something of all earlier elements, so it must see every one


@dataclass(frozen=True)
class Traits:
    """What all stages of one kind do. The effects of a stage's own function come on top."""

    yields: Yields
    holds: Holds = Holds.NOTHING
    is_random: bool = False
    by_position: bool = False  # an element's place decides whether it comes out, or with what
    reads_values: bool = False  # it needs the elements' values, and not only their number
    may_wait: bool = False  # for a file or a server

    @property
    def is_known(self) -> bool:
        return self.yields is not Yields.UNKNOWN

    @property
    def is_source(self) -> bool:
        return self.yields is Yields.SOURCE

    @property
    def batches(self) -> bool:
        return self.yields is Yields.BATCHES

    @property
    def splits(self) -> bool:
        """Whether it keeps a part of its input by position, as when data is divided for validation."""
        return self.yields in (Yields.FIRST, Yields.ALL_BUT_FIRST, Yields.EVERY_NTH)

    @property
    def stores(self) -> bool:
        return self.holds is Holds.STORE

    @property
    def gathers(self) -> bool:
        """Whether it must see all the elements, but takes them in any order."""
        return self.holds is Holds.SUMMARY and not self.by_position

    @property
    def is_one_for_one(self) -> bool:
        """Whether each element read gives one element, whatever the others are."""
        return self.yields is Yields.AS_MANY and self.holds is not Holds.SUMMARY

    @property
    def keeps_pace(self) -> bool:
        """Whether, while it runs, it reads one element of each input for each that it gives."""
        return self.yields in (Yields.AS_MANY, Yields.FIRST, Yields.REPEATS, Yields.SHORTEST)

    @property
    def only_forwards(self) -> bool:
        """Whether it hands on all its input's elements unchanged, in any order and any number of times."""
        return self.yields in (Yields.AS_MANY, Yields.REPEATS) and not self.reads_values

    @property
    def is_transparent(self) -> bool:
        """Whether leaving it out would change nothing but speed."""
        return self.is_one_for_one and not (self.reads_values or self.is_random or self.stores)

    @property
    def treats_elements_apart(self) -> bool:
        """Whether what becomes of an element is the same whichever others come, and in whatever order."""
        if self.by_position or self.holds is Holds.SUMMARY:
            return False
        return self.yields in (Yields.AS_MANY, Yields.REPEATS, Yields.SOME, Yields.PARTS, Yields.ALL_INPUTS)


# Such a stage is timed, but never rewritten.
UNKNOWN = Traits(Yields.UNKNOWN, by_position=True, reads_values=True, may_wait=True)

_IN_MEMORY = Traits(Yields.SOURCE)
_FROM_OUTSIDE = Traits(Yields.SOURCE, may_wait=True)

KINDS = {
    "from_tensor_slices": _IN_MEMORY,
    "from_tensors": _IN_MEMORY,
    "range": _IN_MEMORY,
    "random": Traits(Yields.SOURCE, is_random=True),
    "tfrecord": _FROM_OUTSIDE,
    "text_line": _FROM_OUTSIDE,
    "fixed_length_record": _FROM_OUTSIDE,
    "generator": _FROM_OUTSIDE,
    "iterable": _FROM_OUTSIDE,
    "PyDataset": _FROM_OUTSIDE,
    "dataset": _FROM_OUTSIDE,  # an object of the user's or a library's that is read by index, or iterated
    # One element for each.
    "with_options": Traits(Yields.AS_MANY),
    "assert_cardinality": Traits(Yields.AS_MANY),
    "copy_to_device": Traits(Yields.AS_MANY),
    "prefetch": Traits(Yields.AS_MANY, Holds.BUFFER),
    "workers": Traits(Yields.AS_MANY, Holds.BUFFER),  # threads or processes that run the stages before it
    "permute": Traits(Yields.AS_MANY, is_random=True),  # it shuffles indices, so it needs no buffer
    "shuffle": Traits(Yields.AS_MANY, Holds.BUFFER, is_random=True),
    "cache": Traits(Yields.AS_MANY, Holds.STORE, may_wait=True),
    "snapshot": Traits(Yields.AS_MANY, Holds.STORE, may_wait=True),
    "map": Traits(Yields.AS_MANY, reads_values=True),
    "scan": Traits(Yields.AS_MANY, Holds.SUMMARY, by_position=True, reads_values=True),
    # Grouping elements, and taking them apart.
    "batch": Traits(Yields.BATCHES),
    "padded_batch": Traits(Yields.BATCHES),
    "dense_to_sparse_batch": Traits(Yields.BATCHES, reads_values=True),
    "rebatch": Traits(Yields.GROUPS, Holds.SUMMARY, reads_values=True),
    "group_by_window": Traits(Yields.GROUPS, Holds.SUMMARY, reads_values=True),
    "window": Traits(Yields.GROUPS, by_position=True, reads_values=True),
    "unbatch": Traits(Yields.PARTS, reads_values=True),
    "flat_map": Traits(Yields.PARTS, reads_values=True, may_wait=True),
    "interleave": Traits(Yields.PARTS, reads_values=True, may_wait=True),
    # Choosing elements.
    "take": Traits(Yields.FIRST, by_position=True),
    "skip": Traits(Yields.ALL_BUT_FIRST, by_position=True),
    "shard": Traits(Yields.EVERY_NTH, by_position=True),
    "select": Traits(Yields.PARTS, by_position=True),  # by a list of indices, which may have any length
    "sampler": Traits(Yields.PARTS, is_random=True, by_position=True),  # likewise, drawn for each epoch
    "take_while": Traits(Yields.UNTIL, by_position=True, reads_values=True),
    "filter": Traits(Yields.SOME, reads_values=True),
    "ignore_errors": Traits(Yields.SOME, reads_values=True),
    "unique": Traits(Yields.SOME, Holds.SUMMARY, reads_values=True),
    # Joining passes and inputs.
    "repeat": Traits(Yields.REPEATS),
    "shuffle_and_repeat": Traits(Yields.UNKNOWN, is_random=True, by_position=True, reads_values=True),
    "zip": Traits(Yields.SHORTEST, by_position=True),
    "concatenate": Traits(Yields.ALL_INPUTS),
    "sample_from_datasets": Traits(Yields.MIXTURE, by_position=True),
}
