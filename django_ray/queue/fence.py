"""The fence: the condition under which a claim may still write to its task's row.

The generation excludes earlier claims of the task. The token excludes another task with the same
id, which exists after a failover to a replica that had not received the original row.
"""

from django_ray.db.dialects import CLAIMED_SQL, unindex_text
from django_ray.queue.records import Claim

#: The types of the fields that `get_params` returns, for `Dialect.rows`.
TYPES = {"id": "bigint", "token": "bigint", "generation": "int"}


def _build_condition(prefix: str, token: str, generation: str) -> str:
    # The planner must stay on the primary key, away from the partial indexes on state.
    return (
        f"{prefix}token = {token} AND {prefix}execution_generation = {generation} "
        f"AND {unindex_text(f'{prefix}state')} IN {CLAIMED_SQL}"
    )


#: For a statement about one claim, with `get_params` as its parameters.
CONDITION = f"id = %(id)s AND {_build_condition('', '%(token)s', '%(generation)s')}"


def build_join_condition(task_alias: str, claim_alias: str) -> str:
    """Return the fence for tasks that are joined by id to a table with the columns in TYPES."""
    return _build_condition(f"{task_alias}.", f"{claim_alias}.token", f"{claim_alias}.generation")


def get_params(claim: Claim) -> dict[str, int]:
    """Return the values of the fence's parameters for `claim`."""
    return {"id": claim.id, "token": claim.token, "generation": claim.execution_generation}
