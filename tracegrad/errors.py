"""Exceptions of our own. Where NumPy would raise, tracegrad raises the same built-in type."""


class TracerError(TypeError):
    """A traced value was used where Python needs a real one, or after its trace had ended."""


class UnsupportedError(TypeError):
    """A function, keyword or dtype that tracegrad cannot trace."""


class GradientError(AssertionError):
    """`verify_grad` found a derivative that disagrees with finite differences."""


class DisconnectedInputError(ValueError):
    """A cost does not depend on a value that its gradient was asked for."""


class FileFormatError(ValueError):
    """A file is damaged, of another kind, or in a newer format than this version of tracegrad reads."""


class VerificationError(Exception):
    """A pass, a rewrite rule or a kernel is at fault, and not the traced program."""


class GuardError(Exception):
    """What a guard raises. The code after a guard relies on it, and so never runs before it."""


class PathNotExported(GuardError, ValueError):
    """Python control flow would take this call another way than the call that was exported."""


class GuardFailed(GuardError):
    """A compiled path does not suit this call. Only `jit` sees this, and takes another path."""

    def __init__(self, message: str) -> None:
        self.guard, self.found = map(int, message.split())


def locate(error: Exception, where: str) -> Exception:
    """Adds the user's file and line to an error's message, once."""
    if not getattr(error, "_located", False):
        error._located = True  # type: ignore[attr-defined]
        if error.args == (str(error),):
            error.args = (f"{error} (at {where})",)
        else:
            error.add_note(f"at {where}")
    return error
