"""A client for Ray's Job API that distinguishes definite failures from uncertain ones."""

import base64
import logging
import os
import tempfile
from pathlib import Path
from typing import Any, NamedTuple

import msgspec

from django_ray.exceptions import WorkerError
from django_ray.executors import bootstrap, ray_internals
from django_ray.executors.placement import parse_pool
from django_ray.executors.ray_jobs import BOOT_FAILURE_EXIT_CODE, BOOT_VARIABLE, ENVIRONMENT_PACKAGE
from django_ray.queue.records import Claim

REQUEST_TIMEOUT_SECONDS, UPLOAD_TIMEOUT_SECONDS = 10, 300
# Only ids: the entrypoint runs in a shell, and Ray shows it to everyone.
ENTRYPOINT = "python -m django_ray.executors.ray_jobs.main {} {} {}"


class JobApiUnavailable(Exception):
    """The Job API did not respond. The request may or may not have taken effect."""


class JobRejected(Exception):
    """The Job API rejected the request, and sending it again would not help."""

    @property
    def message(self) -> str:
        return _get_last_line(str(self))


class JobState(NamedTuple):
    """The status of a job, as Ray reports it."""

    is_pending: bool
    has_ended: bool
    # It exited before it could load its task.
    never_booted: bool
    node_was_lost: bool
    message: str


def get_submission_id(claim: Claim) -> str:
    """Return the job id for `claim`. It is deterministic, so a claim never gets two jobs."""
    return f"django-ray-{claim.public_id}-{claim.execution_generation}"


class JobClient:
    """Submits, queries and stops the Ray Job of a claim, with a timeout on each request."""

    def __init__(self, url: str) -> None:
        # Ray would prefer these to the address that it is given.
        for name in ("RAY_ADDRESS", "RAY_API_SERVER_ADDRESS"):
            os.environ.pop(name, None)
        os.environ.update({**ray_internals.QUIET_VARIABLES, **os.environ})
        self._url = url
        self._client: Any = None
        self._directory = tempfile.TemporaryDirectory(prefix="django-ray-")

    def connect(self) -> None:
        """Create Ray's client, unless it exists already."""
        if self._client is None:
            self._client = self._call(_build_client_class(), self._url)

    def submit(self, claim: Claim) -> None:
        """Submit the job for `claim`. Raises JobRejected or JobApiUnavailable."""
        requirements = parse_pool(claim.pool)
        try:
            runtime_env, boot = bootstrap.build_boot_config(
                requirements.runtime_env, is_public=True
            )
        except ValueError as error:
            raise JobRejected(str(error)) from None
        base, _ = bootstrap.build_boot_config(None)
        boot.proof = "TaskExecution", {"id": claim.id, "token": claim.token}
        boot.session_name = f"django_ray job {claim.token:x}.{claim.execution_generation}."
        # Ray shows a job's variables in its metadata, so these are sent in an uploaded package.
        environ, boot.environ = boot.environ, {}
        modules = [*{**base, **runtime_env}.get("py_modules", []), self._write_package(environ)]
        # Encoded, because Ray expands $NAME in these values.
        encoded_boot = base64.b64encode(msgspec.json.encode(boot)).decode()
        reserved = requirements.resources
        self._call(
            self._client.submit_job,
            submission_id=get_submission_id(claim),
            entrypoint=ENTRYPOINT.format(*claim.key),
            runtime_env={
                **base,
                **runtime_env,
                "py_modules": modules,
                "env_vars": {**runtime_env["env_vars"], BOOT_VARIABLE: encoded_boot},
            },
            metadata={"task": claim.name},
            entrypoint_num_cpus=reserved.pop("CPU", None),
            entrypoint_num_gpus=reserved.pop("GPU", None),
            entrypoint_memory=reserved.pop("memory", None),
            entrypoint_resources=reserved or None,
            entrypoint_label_selector=requirements.placement.get("label_selector"),
        )

    def _write_package(self, environ: dict[str, str]) -> str:
        package = Path(self._directory.name, ENVIRONMENT_PACKAGE)
        package.mkdir(exist_ok=True)
        (package / "__init__.py").write_text(f"ENVIRON = {environ!a}\n")
        return str(package)

    def get_state(self, claim: Claim) -> JobState | None:
        """Return the state of the job for `claim`, or None if Ray has no record of it."""
        try:
            info = self._call(self._client.get_job_info, get_submission_id(claim))
        except JobRejected as error:
            if "status code 404" in str(error):
                return None
            raise JobApiUnavailable(str(error)) from None
        error_type = str(info.error_type or "")
        return JobState(
            is_pending=info.status == "PENDING",
            has_ended=info.status.is_terminal(),
            never_booted=info.driver_exit_code in (BOOT_FAILURE_EXIT_CODE, 127)
            or "RUNTIME_ENV_SETUP" in error_type
            or "Error while finding module specification" in (info.message or ""),
            node_was_lost=info.driver_exit_code is None,
            message=_get_last_line(info.message or ""),
        )

    def stop(self, claim: Claim) -> None:
        """Ask Ray to stop the job for `claim`."""
        try:
            self._call(self._client.stop_job, get_submission_id(claim))
        except JobRejected as error:
            raise JobApiUnavailable(str(error)) from None

    def _call(self, function: Any, *args: Any, **kwargs: Any) -> Any:
        from ray.exceptions import AuthenticationError

        try:
            return function(*args, **kwargs)
        except AuthenticationError as error:
            raise WorkerError(f"The Job API refused this worker's token. {error}") from None
        except OSError as error:
            raise JobApiUnavailable(str(error)) from None
        except (RuntimeError, TypeError, ValueError) as error:
            if "ray[default]" in str(error):
                raise WorkerError("--job-api needs django-ray-tasks[cluster].") from None
            raise (JobApiUnavailable if "status code 5" in str(error) else JobRejected)(
                str(error)
            ) from None


def _get_last_line(text: str) -> str:
    """Return the last line of `text`, which is where Ray's messages state their cause."""
    return text.strip().rpartition("\n")[2][:1000]


def _build_client_class() -> Any:
    from ray.job_submission import JobSubmissionClient

    # Ray would log each step of packing the project, for each job.
    for handler in logging.getLogger("ray").handlers:
        handler.setLevel(logging.ERROR)

    class Client(JobSubmissionClient):
        def _do_request(self, method: str, endpoint: str, **kwargs: Any) -> Any:
            timeout = UPLOAD_TIMEOUT_SECONDS if method == "PUT" else REQUEST_TIMEOUT_SECONDS
            return super()._do_request(method, endpoint, **{"timeout": timeout, **kwargs})

    return Client
