"""Telling that the machine was busy with other work, on a fake clock."""

from types import SimpleNamespace

import pytest

from dsource.profiling.probes import cpu


def crowding_after(monkeypatch, seconds, **counters):
    """On two cores, of which this process used none."""
    clock, times = [0.0], dict.fromkeys(counters, 0.0)
    monkeypatch.setattr(cpu, "time", SimpleNamespace(perf_counter=lambda: clock[0], process_time=lambda: 0.0))
    monkeypatch.setattr(cpu.psutil, "cpu_times", lambda: SimpleNamespace(**times))
    monkeypatch.setattr(cpu.psutil, "cpu_count", lambda: 2)
    crowding = cpu.Crowding()
    clock[0] = seconds
    times.update(counters)
    return crowding


@pytest.mark.parametrize(("seconds", "steal", "cores"), [(10, 4.0, 0.4), (10, 0.2, 0), (0.1, 0.02, 0)])
def test_stolen_time_counts_even_with_idle_cores(monkeypatch, seconds, steal, cores):
    crowding = crowding_after(monkeypatch, seconds, idle=2 * seconds - steal, steal=steal)
    assert (crowding.cores_stolen(), crowding.cores_taken()) == (pytest.approx(cores), 0)


def test_busy_cores_on_a_system_that_does_not_count_stolen_time(monkeypatch):
    crowding = crowding_after(monkeypatch, 10, idle=1.0)
    assert (crowding.cores_stolen(), crowding.cores_taken()) == (0, pytest.approx(1.9, abs=0.05))
