from django_ray import child, fan_out, step, wait_for_signal, with_options, workflow
from tests.app.tasks import echo
from tests.payloads.support import LARGE
from tests.payloads.tasks import fail_on_patient, refuse


@workflow
def thrice(value):
    return fan_out(echo, [value] * 3)


@workflow
def approved(value):
    copies = child(thrice, step(echo, value))
    return [copies, wait_for_signal("approval", timeout="1000d").after(copies)]


@workflow
def audited():
    return step(with_options(echo, retention="7d"), "kept")


@workflow
def doomed():
    return step(refuse, LARGE)


@workflow
def failing_on_patient(patient):
    return step(fail_on_patient, step(echo, {patient: patient})[patient])
