"""Running stages on data that a test has written by hand."""

from engine import Context, Middleware, Task


def run_stages(*stages: Middleware, iterations: int = 1, **fields: object) -> Context:
    """Run the stages in a task of their own, on a context that starts with these fields, and return the context."""
    with Task().start(ctx=Context(**fields)) as running:
        for stage in stages:
            running.use(stage)
        running.run(max_step=iterations)
    return running.ctx
