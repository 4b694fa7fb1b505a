"""Formatting that the commands share."""


def size(count: float) -> str:
    """Of memory, from bytes."""
    power = min(max(int(count).bit_length() - 1, 0) // 10, 4)
    return f"{count / 1024**power:.1f} {' KMGT'[power]}iB" if power else f"{count:.0f} B"


def print_fact(label: str, text: object) -> None:
    print(f"{label + ':':9} {text}")
