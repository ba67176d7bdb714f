"""A simulated shop that gives the admin data to show. Its tasks only sleep."""

import random
import time
from typing import Any

from django.tasks import task

from django_ray import (
    PermanentError,
    call,
    current_task,
    enqueue_many,
    fan_out,
    operations,
    options,
    step,
    wait_for_signal,
    workflow,
)


def simulate_work(seconds: float) -> None:
    """Sleep for about `seconds`."""
    time.sleep(seconds * random.uniform(0.5, 1.5))


@task(queue_name="mail")
@options(max_attempts=3, backoff="5s")
def send_receipt(order_id: int, to: str) -> None:
    simulate_work(0.15)
    if random.random() < 0.03:
        raise ConnectionError("The mail server closed the connection.")


@task
def make_thumbnail(photo: str, width: int) -> dict[str, Any]:
    simulate_work(0.2)
    if random.random() < 0.005:
        raise PermanentError(f"{photo} is not an image.")
    return {"name": f"{width}/{photo}", "bytes": random.randrange(4_000, 90_000)}


@task(queue_name="reports")
@options(num_cpus=1)
def export_sales(pages: int) -> str:
    context = current_task()
    for page in range(context.checkpoint or 0, pages):
        simulate_work(0.5)
        context.save_checkpoint(page + 1)
        context.report_progress(page + 1, pages, message="writing pages")
    return "sales.csv"


@task
def check_stock(order_id: int) -> list[int]:
    simulate_work(1)
    return list(range(random.randrange(20, 60)))


@task
def charge(order_id: int) -> str:
    simulate_work(2)
    return f"payment-{order_id}"


@task
def refund(payment: str) -> None:
    simulate_work(1)


@task
def pack(item: int) -> int:
    simulate_work(1)
    return item


@task
def write_invoice(payment: str) -> None:
    simulate_work(2)


@task
def ship(boxes: list[int]) -> int:
    simulate_work(2)
    if random.random() < 0.2:
        raise TimeoutError("The carrier did not answer.")
    return len(boxes)


@task(queue_name="mail")
def ask_for_review(order_id: int) -> None:
    simulate_work(1)


@workflow
def fulfil(order_id: int) -> Any:
    items = step(check_stock, order_id)
    paid = step(charge, order_id).compensate(refund)
    approval = wait_for_signal("approval", timeout="30s", default=True).after(paid)
    invoice = step(write_invoice, paid)
    shipped = step(ship, fan_out(pack, items, limit=3)).when(approval)
    step(ask_for_review, order_id).after(shipped, invoice)
    return shipped


def run_forever() -> None:
    """Create two schedules, then enqueue tasks and workflow runs until interrupted."""
    operations.save_schedule("sales-export", export_sales, every="1m", kwargs={"pages": 60})
    operations.save_schedule("full-export", export_sales, cron="0 2 * * *", kwargs={"pages": 600})
    order_id, next_run = 1000, 0.0
    while True:
        order_id += 1
        if time.monotonic() > next_run:
            fulfil.start(order_id)
            next_run = time.monotonic() + 30
        # With a queue paused, the backlog would otherwise grow for as long as this runs.
        if operations.stats()["ready"] < 5000:
            photos = (f"photo-{order_id}-{n}.jpg" for n in range(random.randrange(12)))
            enqueue_many(call(make_thumbnail, photo, width=320) for photo in photos)
            send_receipt.enqueue(order_id, to=f"customer{order_id}@example.com")
        simulate_work(0.7)
