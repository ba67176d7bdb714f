"""The permissions that the admin's pages require."""

VIEW = "django_ray.view_taskexecution"
VIEW_DATA = "django_ray.view_task_data"
OPERATE = "django_ray.operate"
