def finish(steps):
    """Run every step of an experiment in this thread, and return its result."""
    try:
        while True:
            next(steps)
    except StopIteration as done:
        return done.value
