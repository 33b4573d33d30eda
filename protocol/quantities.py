"""Puts sizes and times in round words, for people to read."""


def size_in_words(size: float) -> str:
    for unit, scale in (("TB", 1e12), ("GB", 1e9), ("MB", 1e6), ("kB", 1e3)):
        if size >= scale:
            return f"{size / scale:.{int(size < 10 * scale)}f} {unit}"
    return f"{size:.0f} B"


def time_in_words(seconds: float) -> str:
    for unit, scale in (("h", 3600), ("min", 60)):
        if seconds >= 2 * scale:
            return f"{seconds / scale:.0f} {unit}"
    return f"{max(1, seconds):.0f} s"
