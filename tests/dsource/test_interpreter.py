"""Each runs in a process of its own, since the settings are shared with all that earlier tests left running."""

import subprocess
import sys
import textwrap


def printed_by(code):
    imports = "import gc, os, sys, weakref\nfrom dsource.interpreter import *\n"
    command = [sys.executable, "-c", imports + textwrap.dedent(code)]
    return subprocess.run(command, capture_output=True, text=True, check=True).stdout.split()


def test_blocks_that_overlap_leave_the_programs_own_settings():
    code = """
        sys.setswitchinterval(0.25)
        gc.set_threshold(500, 9, 8)
        for block in (collector_paused, full_collections_put_off, lambda: switch_interval(0.125)):
            first, second = block(), block()
            first.__enter__()
            second.__enter__()
            first.__exit__(None, None, None)
            print(gc.isenabled(), gc.get_threshold()[2] == 8, round(sys.getswitchinterval(), 3))
            second.__exit__(None, None, None)
        print(gc.isenabled(), *gc.get_threshold(), round(sys.getswitchinterval(), 3))
    """
    during = ["False", "True", "0.25", "True", "False", "0.25", "True", "True", "0.125"]
    assert printed_by(code) == [*during, "True", "500", "9", "8", "0.25"]


def test_a_collector_that_the_program_turned_off_stays_off():
    code = """
        gc.disable()
        with collector_paused():
            pass
        print(gc.isenabled())
    """
    assert printed_by(code) == ["False"]


def test_a_process_that_is_forked_during_a_pause_collects_its_garbage():
    code = """
        with collector_paused():
            if not os.fork():
                print(gc.isenabled(), flush=True)
                os._exit(0)
            os.wait()
    """
    assert printed_by(code) == ["True"]


def test_old_garbage_is_collected_only_after_the_block():
    code = """
        class Cycle:
            pass

        old = Cycle()
        old.itself = old
        gc.collect()
        remains = weakref.ref(old)
        del old
        with full_collections_put_off():
            # Python collects everything once the objects that last have grown by a quarter.
            lasting = [[] for _ in range(300_000)]
            print(remains() is None)
        lasting += [[] for _ in range(300_000)]
        print(remains() is None)
    """
    assert printed_by(code) == ["False", "True"]
