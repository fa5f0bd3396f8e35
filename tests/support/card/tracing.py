"""Keeps coverage's tracer out of the simulator, which it would make almost twice as slow."""

import sys


def untraced(function, *args):
    """Call `function` with no tracer.

    This is no context manager, because the tracer must see the return of each call that it saw.
    """
    tracer = sys.gettrace()
    sys.settrace(None)
    try:
        return function(*args)
    finally:
        sys.settrace(tracer)
