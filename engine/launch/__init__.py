"""Running one script in several processes: on this machine over shared memory, or on Ray.

The process that the user started is the lead learner, and its `Team` starts the others, each a `Worker`. A worker runs
the same script and makes one iteration for each order that it gets. Orders are the only credit, so no queue can grow.
"""
