# Prometheus alerting rules. Every web process reports the same values, hence `max`.
groups:
  - name: django-ray
    rules:
      - alert: TaskQueueHasNoWorker
        expr: >
          max by (queue) (django_ray_queue_tasks{status="ready"}) > 0
          and max by (queue) (django_ray_queue_workers) == 0
          and max by (queue) (django_ray_queue_paused) == 0
        for: 2m
        labels: {severity: page}
        annotations:
          summary: "No worker serves the queue {{ $labels.queue }}."
          action: "manage.py django_ray_worker --queue={{ $labels.queue }}"

      - alert: TaskQueueIsBehind
        expr: >
          max by (queue) (django_ray_queue_oldest_ready_seconds) > 600
          and max by (queue) (django_ray_queue_paused) == 0
        for: 5m
        labels: {severity: ticket}
        annotations:
          summary: "A task has waited {{ $value | humanizeDuration }} on {{ $labels.queue }}."
          action: manage.py django_ray doctor

      - alert: TaskErrorBudgetBurnsFast
        expr: max(django_ray_slo_burn_rate{window="1h"}) >= 14.4
        for: 2m
        labels: {severity: page}
        annotations:
          summary: At this rate, a month's error budget is gone within 50 hours.
          action: manage.py django_ray dlq list --since 1h

      - alert: TaskErrorBudgetBurnsSteadily
        expr: >
          max(django_ray_slo_burn_rate{window="3d"}) > 1
          and max(django_ray_slo_burn_rate{window="6h"}) > 1
        for: 1h
        labels: {severity: ticket}
        annotations:
          summary: Tasks have been failing more often than the target allows.
          action: manage.py django_ray slo report

      - alert: TaskDeadLettersAdded
        expr: max by (queue) (delta(django_ray_queue_tasks{status="dead_letters"}[15m])) > 0
        labels: {severity: ticket}
        annotations:
          summary: "Tasks on {{ $labels.queue }} have failed permanently."
          action: "manage.py django_ray dlq list --since 15m"

      - alert: TaskKeepsCrashing
        expr: >
          max by (task, ending)
          (increase(django_ray_attempts_total{ending=~"crashed|out_of_memory"}[15m])) > 3
        labels: {severity: ticket}
        annotations:
          summary: "{{ $labels.task }} keeps crashing its runner: {{ $labels.ending }}."
          action: "manage.py django_ray tasks list --task {{ $labels.task }}"

      - alert: TaskWorkerIsUnwell
        expr: max by (status) (django_ray_workers{status=~"silent|disconnected"}) > 0
        for: 5m
        labels: {severity: ticket}
        annotations:
          summary: "A worker is {{ $labels.status }}."
          action: manage.py django_ray workers list

      - alert: TaskMetricsAreMissing
        expr: absent(django_ray_slo_target)
        for: 5m
        labels: {severity: page}
        annotations:
          summary: The site or its database does not answer, so no other rule can fire.
