"""What a kernel, or the host, can do wrong."""


class Fault(Exception):
    pass


class OutOfBounds(Fault):
    """Also the use of freed memory, and of an address in the wrong state space."""


class Misaligned(Fault):
    pass


class Race(Fault):
    pass


class UninitializedRead(Fault):
    pass


class Deadlock(Fault):
    pass
