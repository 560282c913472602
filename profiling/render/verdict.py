"""A profile's answer in words, for the terminal and the page alike."""

from dsource.durations import format_ms
from dsource.profiling.reports.profile import Profile

CAUSES = {
    "cpu": "computing",
    "gil": "Python code that holds the lock",
    "io": "waiting, without using the CPU",
    "overhead": "many tiny elements",
}


def headline(profile: Profile) -> str:
    stall = profile.stall_fraction or 0.0
    low, high = profile.stall_interval or (stall, stall)
    interval = f"95% interval {low:.0%} to {high:.0%}"
    match profile.verdict:
        case "input-bound":
            return (
                f"Input-bound: {stall:.0%} of each step is lost to the input ({interval}). "
                f"A perfect pipeline would be up to {profile.max_speedup or 1 / (1 - stall):.1f}× as fast."
            )
        case "compute-bound":
            return f"Compute-bound: the input costs {stall:.0%} of each step ({interval}). Nothing needs fixing in it."
        case "inconclusive":
            return (
                f"Inconclusive: the input costs about {stall:.0%} of each step ({interval}). Try a longer --duration."
            )
    unit = "batch" if profile.batch_size else "element"
    rate = (profile.batch_size or 1) / profile.step_ms.input * 1000
    return (
        f"Input only: {format_ms(profile.step_ms.input)} per {unit}, {rate:,.0f} examples per second. "
        "Add --model or --step-time for a verdict."
    )
