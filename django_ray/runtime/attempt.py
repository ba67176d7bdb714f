"""Running one attempt: from a claim to an outcome."""

import logging
import os
import sys
import traceback
from collections.abc import Callable
from contextlib import ExitStack, suppress
from typing import Any, NoReturn

from asgiref.sync import async_to_sync, sync_to_async
from django.db.transaction import TransactionManagementError
from django.tasks import TaskContext

from django_ray import db, payloads
from django_ray.exceptions import Interrupted, InvalidValue, PayloadUnavailable, Retry, UnknownTask
from django_ray.payloads import codec
from django_ray.queue import records, task_updates
from django_ray.queue.records import Claim, Outcome
from django_ray.runtime import db_retry, outcomes, task_loader, task_signals
from django_ray.runtime.context import CurrentTask, active_attempt, restore_call, serialize_report
from django_ray.runtime.environment import ExecutionEnvironment, ThreadScope
from django_ray.runtime.progress_writer import progress_writer
from django_ray.states import Ending, State, StopReason
from django_ray.tasks import middleware
from django_ray.tasks.declarations import RayTask
from django_ray.utils import clock
from django_ray.utils.task_types import AnyResult
from django_ray.values import EncodedValue

logger = logging.getLogger("django_ray")

OPEN_TRANSACTION_MESSAGE = "The task left a transaction open, so its writes were rolled back."


def _wrap_async(func: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap `func` like async_to_sync, whose futures drop an exception that is falsy."""

    async def caught(args: Any, kwargs: Any) -> tuple[Any, Exception | None]:
        try:
            return await func(*args, **kwargs), None
        except Exception as error:
            return None, error

    def call(*args: Any, **kwargs: Any) -> Any:
        value, error = async_to_sync(caught)(args, kwargs)
        if error is not None:
            raise error
        return value

    return call


def _exit_forked_child(error: BaseException | None) -> NoReturn:
    """Exit a child that the task forked and that returned from it, so that it runs no task."""
    code = error.code if isinstance(error, SystemExit) else error
    if isinstance(code, BaseException):
        traceback.print_exception(code)
    with suppress(OSError, ValueError):
        sys.stdout.flush()
    os._exit(code if isinstance(code, int) else code is not None)


class Attempt:
    """One execution of a task's function, with the loading before it and the outcome after it."""

    # Defaults are class attributes, which keeps the cost of an empty task down.
    sequence_number = 0
    #: Why the task has been asked to stop.
    stop_reason: str | None = None
    #: The stop request reached the task's code, so a normal return may be an early one.
    stop_acknowledged = False
    #: True while the task's function runs. Only then may an exception be raised into it.
    in_body = False
    is_finished = False
    #: Its outcome is on its way to the worker, and it holds no thread.
    is_released = False
    #: The thread in which its synchronous code runs.
    scope: ThreadScope | None = None
    error: BaseException | None = None
    _context: CurrentTask | None = None
    _result: AnyResult | None = None
    _text: str | None = None
    _is_inline = _has_time_limit = False
    _finished = 0.0
    middleware_context: dict[str, Any] = {}
    _claim_handler: Callable[..., None] | None = None
    args: list[Any]
    kwargs: dict[str, Any]

    def __init__(self, claim: Claim, environment: ExecutionEnvironment) -> None:
        self.claim, self.environment = claim, environment
        self.started = clock.now()

    @property
    def context(self) -> CurrentTask:
        if self._context is None:
            self._context = CurrentTask(self)
        return self._context

    @property
    def run_id(self) -> str | None:
        return records.parse_run_id(self.claim.captured) if self.claim.root_id else None

    def get_report(self) -> tuple[str | None, str | None]:
        """Return the progress and metadata as their columns store them."""
        return serialize_report(self.context)

    def run(self) -> Outcome:
        """Run the task in this thread. Call it in a context of its own, with `scope` set."""
        active_attempt.set(self)
        if early_outcome := self._prepare():
            self.environment.clean_up(self)
            return early_outcome
        value = None
        try:
            func = self.code.task.func
            call = _wrap_async(func) if self.code.is_async else func
            if middleware.get_layers():
                with self._enter_middleware():
                    value = self._call(call)
            else:
                value = self._call(call)
        except BaseException as error:
            self.in_body, self.error = False, error
        self._leave_body()
        # A lazy value is evaluated in the task's own session.
        is_simple = self.error is None and self._encode_inline(value)
        self._finished = clock.now()
        outcome = self._build_outcome(value, self.environment.clean_up(self))
        if self._result or not is_simple:
            self.environment.clean_up(self)
        return outcome

    async def arun(self, wrap: Callable[[Any], Any] = lambda body: body) -> Outcome:
        """Run the task on this event loop. Whatever may block goes to the attempt's thread."""
        active_attempt.set(self)
        claim = self.claim
        may_block = self.environment.is_observed or not (
            claim.input
            and payloads.is_plain(claim.input)
            and not (claim.attempts or claim.input_payload_id or claim.checkpoint_payload_id)
        )
        if early_outcome := await sync_to_async(self._prepare)() if may_block else self._prepare():
            return early_outcome
        value = None
        try:
            func = self.code.task.func
            call = func if self.code.is_async else sync_to_async(func, thread_sensitive=False)
            with self._enter_middleware():
                if self._deferred:
                    await sync_to_async(self._restore_values)()
                self.in_body = True
                value = await wrap(call(*self.args, **self.kwargs))
                self.in_body = False
        except BaseException as error:
            self.in_body, self.error = False, error
        if self.error is None and not self._encode_inline(value):
            may_block = True
            await sync_to_async(self._encode_inline)(value)
        was_in_transaction = await self.environment.wait_for_async_work(self)
        self._leave_body()
        self.environment.restore_process(self)
        if may_block or was_in_transaction or self.error is not None:
            return await sync_to_async(self._build_outcome)(value, was_in_transaction)
        return self._build_outcome(value, False)

    def build_error_outcome(self, error: BaseException) -> Outcome:
        """Return the outcome for an exception that escaped `run`, such as a late interrupt."""
        self.is_finished = True
        if self.stop_reason and self.stop_acknowledged:
            return outcomes.build_stopped_outcome(self.claim, self.stop_reason)[0]
        logger.error("Task id=%s could not be concluded.", self.claim.public_id, exc_info=error)
        return outcomes.build_error_outcome(self.claim, error, final=True)

    def _encode_inline(self, value: Any) -> bool:
        """Encode `value`, and return whether it can be stored inline without I/O."""
        # `_build_success` encodes the value again, and reports the error.
        try:
            self._text = self._text or codec.dumps(value, "the result")
        except Exception:
            return False
        self._is_inline = payloads.is_plain(self._text)
        return self._is_inline

    def _leave_body(self) -> None:
        if self.environment.is_forked_child:
            _exit_forked_child(self.error)
        if self._has_time_limit:
            self.environment.note_body_end(self)

    def _call(self, func: Callable[..., Any]) -> Any:
        self.in_body = True
        try:
            if self._deferred:
                self._restore_values()
            return func(*self.args, **self.kwargs)
        finally:
            self.in_body = False

    def _restore_values(self) -> None:
        self.args, self.kwargs = restore_call(self._context, [self.args, self.kwargs])

    def _enter_middleware(self) -> ExitStack:
        return middleware.enter_layers(self.context, self.middleware_context)

    def _prepare(self) -> Outcome | None:
        """Load the code and arguments. Return an outcome if the function must not run."""
        claim = self.claim
        if claim.expires_at and claim.expires_at <= self.started:
            return outcomes.build_expired_outcome(claim)
        try:
            self._load()
        except UnknownTask as error:
            if claim.name not in self.environment.unknown_names:
                self.environment.unknown_names.add(claim.name)
                logger.warning("%s Its tasks wait for a worker that can run them.", error)
            return outcomes.build_unknown_task_outcome(claim, error)
        except (PayloadUnavailable, *db.OUTAGE_ERRORS) as error:
            return outcomes.build_unavailable_outcome(claim, error)
        except Exception as error:
            self.error = error
            logger.exception("Task id=%s path=%s cannot start.", claim.public_id, claim.name)
            return self._complete_outcome(outcomes.build_error_outcome(claim, error, final=True))
        if self._claim_handler:
            return self._run_claim_handler(self._claim_handler)
        if self._result:
            task_signals.send_task_started(self._result)
        options = self.code.options
        self._has_time_limit = bool(options.timeout or options.soft_timeout)
        # A rate limit counts from the start of the function. Tasks with a `slot` have none.
        if claim.solo or self._has_time_limit or (claim.limit_key and not claim.slot):
            self.started = clock.now()
            self.environment.note_body_start(self, options)
        return None

    def _run_claim_handler(self, work: Callable[..., None]) -> Outcome:
        """Run a workflow's own work. It ends the claim itself, so the fence drops this outcome."""
        claim = self.claim
        try:
            with self._enter_middleware():
                self._call(work)
            outcome = claim.build_unstarted_outcome()
        except Interrupted:
            outcome, _ = outcomes.build_stopped_outcome(
                claim, self.stop_reason or StopReason.SHUTDOWN
            )
        except UnknownTask as error:
            outcome = outcomes.build_unknown_task_outcome(claim, error)
        except (PayloadUnavailable, *db.OUTAGE_ERRORS) as error:
            outcome = outcomes.build_unavailable_outcome(claim, error)
        except Retry as error:
            outcome = claim.build_outcome(State.QUEUED, due=clock.now() + error.after)
        except BaseException as error:
            self.error = error
            logger.exception("Task id=%s path=%s failed.", claim.public_id, claim.name)
            outcome = outcomes.build_error_outcome(claim, error)
        return self._complete_outcome(outcome)

    def _load(self) -> None:
        claim = self.claim
        self.code = code = task_loader.load_task(claim)
        self._deferred: list[EncodedValue] = []
        self.args, self.kwargs = task_loader.load_arguments(claim, code, self._deferred)
        if claim.captured:
            self.middleware_context = middleware.decode_context(claim.captured)
        if claim.checkpoint or claim.checkpoint_payload_id:
            checkpoint = payloads.load_value(
                claim.checkpoint, claim.checkpoint_payload_id, self._deferred
            )
            self._context = CurrentTask(self, checkpoint)
        elif claim.metadata:
            self._context = CurrentTask(self)
        if isinstance(code.task, RayTask):
            self._claim_handler = code.task.get_claim_handler(claim)
        if self._claim_handler:
            return
        if self.environment.is_observed or code.task.takes_context:
            result = self._get_running_result()
            if code.task.takes_context:
                self.args = [TaskContext(task_result=result), *self.args]

    def _get_running_result(self) -> AnyResult:
        if self._result is None:
            call = self.args, self.kwargs
            self._result = task_signals.build_running_result(
                self.claim, self.code.task, call, self.started
            )
        return self._result

    def _build_outcome(self, value: Any, was_in_transaction: bool) -> Outcome:
        claim = self.claim
        if was_in_transaction and self.error is None:
            self.error = TransactionManagementError(OPEN_TRANSACTION_MESSAGE)
        is_snoozed = self.stop_reason == StopReason.SHUTDOWN and isinstance(self.error, Retry)
        if self.stop_reason == StopReason.USER and claim.root_id and self.error is None:
            # The run compensates this result. `complete_claims` still makes the step CANCELLED.
            outcome = self._build_success(value)
            if self.stop_acknowledged:
                result = outcome.result, outcome.result_payload
                outcome, self.error = outcomes.build_stopped_outcome(claim, self.stop_reason)
                outcome.result, outcome.result_payload = result
        elif (
            self.stop_reason
            and (self.stop_acknowledged or self.stop_reason == StopReason.USER)
            and not is_snoozed
        ):
            outcome, self.error = outcomes.build_stopped_outcome(claim, self.stop_reason)
        elif self.error is not None:
            outcome = outcomes.build_error_outcome(claim, self.error)
        else:
            outcome = self._build_success(value)
        self._complete_outcome(outcome)
        if self._result or self.error is not None:
            self._send_finished_signal(outcome, value)
        return outcome

    def _build_success(self, value: Any) -> Outcome:
        claim = self.claim
        try:
            text: str | None = self._text or codec.dumps(value, "the result")
            assert text is not None
            payloads.check_size(text, "The result")
            payload_key = None
            if not (self._is_inline or payloads.is_plain(text)):
                text, payload_key = db_retry.retry_until_available(
                    task_updates.save_result, claim, text
                )
        except Exception as error:
            # The function has returned, so a retry would only repeat its side effects.
            # Django's own backends report a value that cannot be stored as a plain TypeError.
            self.error = TypeError(*error.args) if type(error) is InvalidValue else error
            return outcomes.build_error_outcome(claim, self.error, final=True)
        generation = claim.execution_generation
        return Outcome(
            claim.id,
            claim.token,
            generation,
            State.SUCCEEDED,
            Ending.SUCCEEDED,
            result=text,
            result_payload=payload_key,
        )

    def _complete_outcome(self, outcome: Outcome) -> Outcome:
        self.is_finished = True
        outcome.started, outcome.finished = self.started, self._finished or clock.now()
        outcome.runner = self.environment.name
        if self._context:
            progress_writer.cancel_write(self)
            outcome.progress, outcome.metadata = self.get_report()
        return outcome

    def _send_finished_signal(self, outcome: Outcome, value: Any) -> None:
        try:
            result = self._get_running_result()
        except db.OUTAGE_ERRORS:
            logger.error("Task id=%s ended: %s", self.claim.public_id, outcome.traceback)
        else:
            task_signals.send_task_finished(
                result, outcome, value if self.error is None else None, self.error
            )
