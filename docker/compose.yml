# The example site on a Ray cluster. `make up` writes the secrets to docker/.env and starts it.
name: django-ray

x-app: &app
  build:
    context: ..
    dockerfile: docker/Dockerfile
  init: true
  restart: unless-stopped
  volumes:
    - media:/data/media
  # Tasks run on Ray's nodes, so those need the site's environment as well.
  environment: &environment
    DATABASE_URL: postgres://tasks:${POSTGRES_PASSWORD:?run make up}@postgres/tasks
    SECRET_KEY: ${SECRET_KEY:?run make up}
    DJANGO_RAY_METRICS_TOKEN: ${METRICS_TOKEN:?run make up}
    RAY_AUTH_MODE: token
    RAY_AUTH_TOKEN: ${RAY_AUTH_TOKEN:?run make up}

services:
  postgres:
    image: postgres:17
    restart: unless-stopped
    environment:
      POSTGRES_USER: tasks
      POSTGRES_PASSWORD: ${POSTGRES_PASSWORD:?run make up}
    volumes:
      - postgres:/var/lib/postgresql/data
    healthcheck:
      # Over TCP, because the server that sets a new database up listens only on a socket.
      test: [CMD, pg_isready, --host=127.0.0.1, --username=tasks]
      interval: 2s
      retries: 30

  migrate:
    <<: *app
    command: [migrate]
    restart: "no"
    depends_on:
      postgres: {condition: service_healthy}

  ray-head:
    <<: *app
    command: [ray, start, --block, --head, --port=6379, --num-cpus=0, --object-store-memory=200000000]
    shm_size: 256m
    healthcheck:
      test: [CMD, ray, health-check, --address=127.0.0.1:6379]
      interval: 10s
      start_period: 60s

  ray-node:
    <<: *app
    command: [ray, start, --block, --address=ray-head:6379, --object-store-memory=500000000]
    shm_size: 1g
    depends_on:
      ray-head: {condition: service_healthy}

  web:
    <<: *app
    command: [web]
    ports:
      - 127.0.0.1:${WEB_PORT:-8000}:8000
    depends_on:
      migrate: {condition: service_completed_successfully}
    healthcheck:
      test:
        - CMD
        - python
        - -c
        - from urllib.request import urlopen; urlopen("http://127.0.0.1:8000/ray/health/")
      interval: 10s
      start_period: 30s

  worker:
    <<: *app
    command: [worker-cluster]
    environment:
      <<: *environment
      RAY_ADDRESS: ray://ray-head:10001
      DJANGO_RAY_QUEUES: ${DJANGO_RAY_QUEUES:-default}
      DJANGO_RAY_CONCURRENCY: ${DJANGO_RAY_CONCURRENCY:-4}
    # Docker's ten seconds are less than SHUTDOWN_TIMEOUT.
    stop_grace_period: 30s
    depends_on:
      migrate: {condition: service_completed_successfully}
      ray-node: {condition: service_started}
    healthcheck:
      test: [CMD, python, manage.py, django_ray, workers, check]
      interval: 30s
      start_period: 60s

volumes:
  media:
  postgres:
