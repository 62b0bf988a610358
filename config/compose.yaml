# Two Pleat replicas on one PostgreSQL, behind nginx on port 8787. See docs/operating.md.
# This file has not been run against a Docker engine.
#
#   export POSTGRES_PASSWORD=$(openssl rand -hex 16) PLEAT_ADMIN_TOKEN=$(openssl rand -hex 16)
#   docker compose -f config/compose.yaml up --build
#
# The replicas read pleat.toml, beside this file.
# Keep both values. The password is fixed when the database's volume is first made, and goes into a URL.
name: pleat

x-replica: &replica
  build: ..
  restart: unless-stopped
  stop_grace_period: 45s # longer than shutdown_grace_seconds
  depends_on:
    postgres:
      condition: service_healthy
  configs:
    - source: settings
      target: /etc/pleat.toml
  environment:
    PLEAT_CONFIG: /etc/pleat.toml
    PLEAT_DATABASE: postgresql://pleat:${POSTGRES_PASSWORD:?set POSTGRES_PASSWORD}@postgres/pleat
    PLEAT_ADMIN_TOKEN: ${PLEAT_ADMIN_TOKEN:?set PLEAT_ADMIN_TOKEN}
    # These are taken from your shell where they are set.
    PLEAT_UPSTREAM:
    PLEAT_ANTHROPIC_UPSTREAM:
    PLEAT_CLIENT_KEYS:
    PLEAT_WORKERS:
    PLEAT_RETENTION_DAYS:

services:
  # Each has a volume that outlives it: rows wait there until the database has them.
  replica-1:
    <<: *replica
    volumes: ["replica-1:/data"]
  replica-2:
    <<: *replica
    volumes: ["replica-2:/data"]

  postgres:
    image: postgres:17
    restart: unless-stopped
    environment:
      POSTGRES_USER: pleat
      POSTGRES_PASSWORD: ${POSTGRES_PASSWORD:?set POSTGRES_PASSWORD}
    volumes: ["postgres:/var/lib/postgresql/data"]
    healthcheck:
      test: ["CMD", "pg_isready", "--host=127.0.0.1", "--username=pleat"]
      interval: 2s
      retries: 30

  balancer:
    image: nginx:1.28-alpine
    restart: unless-stopped
    depends_on: [replica-1, replica-2]
    # It speaks plain HTTP, and calls carry keys. Add TLS before you publish it beyond this machine.
    ports: ["127.0.0.1:8787:8787"]
    configs:
      - source: nginx
        target: /etc/nginx/conf.d/default.conf

configs:
  settings:
    file: ./pleat.toml
  nginx:
    content: |
      resolver 127.0.0.11 valid=5s;
      map $$http_upgrade $$connection_upgrade {
        default upgrade;
        "" "";
      }
      upstream pleat {
        zone pleat 64k;
        server replica-1:8787 resolve;
        server replica-2:8787 resolve;
        keepalive 64;
      }
      server {
        listen 8787;
        # Its logs would quote query strings, and some clients put their key there.
        access_log off;
        error_log stderr crit;
        underscores_in_headers on; # Codex sends session_id
        client_max_body_size 0;
        large_client_header_buffers 4 64k;
        location / {
          proxy_pass http://pleat;
          proxy_http_version 1.1;
          proxy_set_header Upgrade $$http_upgrade;
          proxy_set_header Connection $$connection_upgrade;
          proxy_set_header Host $$http_host;
          proxy_request_buffering off;
          proxy_buffering off;
          proxy_buffer_size 64k;
          proxy_buffers 4 64k;
          proxy_connect_timeout 2s;
          proxy_read_timeout 1000s;
        }
      }

volumes:
  replica-1:
  replica-2:
  postgres:
