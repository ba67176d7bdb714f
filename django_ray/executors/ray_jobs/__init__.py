"""The executor that runs each task as a Ray Job, which can outlive its worker.

Each job stores its own outcome.
"""

MODE = "job-api"
BOOT_VARIABLE = "DJANGO_RAY_JOB_BOOT"
ENVIRONMENT_PACKAGE = "django_ray_job_environment"
# A job's exit code when it cannot load the project: EX_CONFIG.
BOOT_FAILURE_EXIT_CODE = 78
