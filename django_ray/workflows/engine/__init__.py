"""The state machine of workflow runs. Every write happens under the lock of the root run.

A *container* is a run or a fan-out. Its *members* are its nodes or items, numbered by `position`.
Compensations have negative positions, and system tasks and detached rows have none. A node starts
once its dependencies have ended, and a container finishes once its members have. Work that is too
slow for a worker's transaction is deferred to a *system task*.
"""
