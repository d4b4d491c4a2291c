"""Running one script in several processes: on this machine over shared memory, or on Ray.

The process that the user started is the lead learner, and its `Driver` starts the others, each a `Worker`. A worker
runs the same script and makes one iteration for each command that it gets. Commands are the only credit, so no queue
can grow.
"""
