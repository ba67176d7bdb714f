# One image for the site, the workers and Ray's nodes, so their code and versions always agree.
FROM python:3.14-slim

ENV PYTHONUNBUFFERED=1 \
    PYTHONPATH=/app \
    DJANGO_SETTINGS_MODULE=example_project.settings \
    DEBUG=false \
    MEDIA_ROOT=/data/media \
    RAY_USAGE_STATS_ENABLED=0 \
    PATH=/opt/venv/bin:$PATH

# Without ray_bootstrap_config.yaml, Ray asks cloud metadata addresses where it is running.
RUN useradd --create-home --uid 1000 app \
    && echo '{}' > /home/app/ray_bootstrap_config.yaml \
    && install --directory --owner app /data/media

WORKDIR /app
COPY pyproject.toml uv.lock README.md LICENSE ./
COPY django_ray django_ray
RUN pip install --no-cache-dir uv \
    && UV_PROJECT_ENVIRONMENT=/opt/venv uv sync --frozen --no-cache --compile-bytecode \
    --no-default-groups --group docker

COPY manage.py ./
COPY example_project example_project
COPY docs docs
COPY docker docker
RUN DEBUG=true python manage.py collectstatic --no-input

USER 1000
EXPOSE 8000
ENTRYPOINT ["/app/docker/entrypoint.sh"]
CMD ["web"]
