COMPOSE ?= docker compose
STACK = $(COMPOSE) --file docker/compose.yml
# A service that is not named keeps its size.
SIZES = $(if $(WORKERS),--scale worker=$(WORKERS) worker) $(if $(NODES),--scale ray-node=$(NODES) ray-node)

.PHONY: up down status scale logs

up: docker/.env ## Build and start the Docker stack
	$(STACK) up --build --detach $(ARGS)

down: docker/.env ## Stop the stack, and keep its data
	$(STACK) down $(ARGS)

status: docker/.env ## Show the stack's containers, and what `doctor` finds
	$(STACK) ps
	$(STACK) exec -T web python manage.py django_ray doctor

scale: docker/.env ## Resize the stack: make scale WORKERS=4 NODES=2
	$(if $(WORKERS)$(NODES),,$(error Give WORKERS, NODES or both, as in: make scale WORKERS=4))
	$(STACK) up --detach --no-recreate --no-deps $(SIZES)

logs: docker/.env ## Show the stack's logs: make logs SERVICE=worker ARGS=--follow
	$(STACK) logs --tail 200 $(ARGS) $(SERVICE)

# Written once: the database keeps the password that it was made with.
docker/.env:
	umask 077; for name in POSTGRES_PASSWORD SECRET_KEY METRICS_TOKEN RAY_AUTH_TOKEN; do \
		echo "$$name=$$(od -An -N32 -tx1 /dev/urandom | tr -d ' \n')"; \
	done > $@
