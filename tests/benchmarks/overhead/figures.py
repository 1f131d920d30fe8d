"""Prints measurements."""

from statistics import median


def spread(values, scale=1.0):
    return f"{median(values) * scale:,.5g} [{min(values) * scale:,.5g}, {max(values) * scale:,.5g}]"


def row(title, ours, peer, theirs, target, unit="", scale=1.0):
    ratio = median(ours) / median(theirs)
    print(
        f"{title}\n    farm {spread(ours, scale)} {unit}; {peer} {spread(theirs, scale)} {unit}; ratio {ratio:.4g} ({target})",
        flush=True,
    )


def percentile(values, share):
    return sorted(values)[min(int(share * len(values)), len(values) - 1)]
