from django.contrib.auth.models import User
from django.tasks import task


def add_first_name(batch):
    return batch | {"first_name": [name.upper() for name in batch["username"]]}


@task
def fill_first_names(staff_user):
    from django_ray.contrib.ray_data import read_queryset, write_queryset

    dataset = read_queryset(User.objects.exclude(pk=staff_user.pk), rows_per_block=2)
    return write_queryset(dataset.map_batches(add_first_name), User)
