# The configuration of the worker in docker-compose.yml, which reloads it when it changes.
# ${NAME} reads .env. `haltwire init` writes a longer example, with routes and receivers.

external_url: http://localhost:4318

budgets:
  - {name: task, per: task, warn_usd: 0.10}
  - {name: fleet, per: day, limit_usd: 50}
