"""Every state transition of a task, and its SQL. It reaches workflows only through `hooks`.

A QUEUED task is ready, or is held as "deferred" (not due yet) or "limited" (it needs a slot).

    From                 To                     Function or module
    (new)                QUEUED                 enqueue.enqueue_rows
    QUEUED               deferred               unique (a debounce)
    deferred             ready or limited       transitions.promote_due_tasks
    limited              ready                  transitions.admit_limited_tasks
    ready                limited                limits.overrides.revoke_slots
    ready                RUNNING                claim, fair_claim
    limited              RUNNING                claim, after a task of its key and in its slot
    RUNNING              CANCELLING             changes.mark_cancelling (by a user)
                                                task_updates.mark_stopping (timeout, shutdown)
    RUNNING, CANCELLING  QUEUED or final        complete
    QUEUED, WAITING      final                  changes.finish_unclaimed
    QUEUED               EXPIRED                transitions.expire_overdue_tasks
    unfinished           CANCELLING, CANCELLED  transitions.cancel_tasks
    final, unsuccessful  QUEUED                 transitions.requeue_tasks
"""
