def printable(text: str) -> str:
    """With line breaks and the characters that command a terminal written as Python's escapes."""
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)


class CheckpointError(ValueError):
    """A checkpoint that cannot be read. The message names the file or tensor, and the cause."""

    def __init__(self, *messages: object) -> None:
        # The names come from a stranger's files, and the message goes to a terminal or a log.
        super().__init__(*(printable(m) if isinstance(m, str) else m for m in messages))


def two_readings(what: str, first: str, second: str) -> CheckpointError:
    """For two tensors or modules that each could be `what`."""
    return CheckpointError(
        f"the checkpoint has both {first} and {second}, and either could be {what}: "
        "remove the stale one"
    )
