import gc
import weakref

from dsource.profiling.probes.sampling import ready_for_sampling


class Cycle:
    def __init__(self):
        self.itself = self


def test_old_garbage_is_not_collected_while_lines_are_sampled():
    thresholds, old = gc.get_threshold(), Cycle()
    gc.collect()
    remains = weakref.ref(old)
    del old
    with ready_for_sampling():
        # Python collects everything once the objects that last have grown by a quarter.
        lasting = [[] for _ in range(len(gc.get_objects()) // 2 + 300_000)]
        assert remains() is not None
    assert gc.get_threshold() == thresholds
    lasting += [[] for _ in range(300_000)]
    assert remains() is None
