#!/bin/sh
# entrypoint.sh web | worker | worker-cluster | migrate [FLAG...], or any other command.
# Each ends in exec, so that the container's SIGTERM reaches the program itself.
set -eu

refuse() {
    echo "entrypoint.sh: $1" >&2
    exit 1
}

# The worker reads DJANGO_RAY_CONCURRENCY itself, as it does every setting.
worker() {
    queues=${DJANGO_RAY_QUEUES:-${DJANGO_RAY_QUEUE:-}}
    [ -z "$queues" ] || set -- --queue="$queues" "$@"
    exec python manage.py django_ray_worker "$@"
}

[ $# -gt 0 ] || refuse "give web, worker, worker-cluster, migrate or a command."
role=$1
shift

case $role in
    web)
        exec gunicorn --bind "${WEB_BIND:-0.0.0.0:8000}" --pythonpath docker "$@" \
            "${WSGI_MODULE:-example_wsgi}"
        ;;
    worker)
        worker --local "$@"
        ;;
    worker-cluster)
        [ -n "${RAY_ADDRESS:-}" ] || refuse "worker-cluster needs RAY_ADDRESS, such as ray://ray-head:10001."
        worker --cluster="$RAY_ADDRESS" "$@"
        ;;
    migrate)
        exec python manage.py migrate --no-input "$@"
        ;;
    *)
        exec "$role" "$@"
        ;;
esac
