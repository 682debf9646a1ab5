# The gateway and the inspector on PostgreSQL and Redis. docs/production.md has the steps.
name: tellwhy

services:
  tellwhy:
    build: .
    command: [serve, --workers, "2"]
    # Upstream keys, sinks' secrets and any further tokens.
    env_file: .env
    environment:
      DATABASE_URL: postgresql://tellwhy@postgres/tellwhy
      PGPASSWORD: ${POSTGRES_PASSWORD:?set it in .env}
      REDIS_URL: redis://redis
      TELLWHY_SECRET_KEY: ${TELLWHY_SECRET_KEY:?set it in .env}
      TELLWHY_READ_TOKEN: ${TELLWHY_READ_TOKEN:?set it in .env}
    volumes:
      - ./deploy:/etc/tellwhy:ro
    # Plain HTTP, so only for this machine. Put a proxy with TLS in front.
    ports:
      - 127.0.0.1:8787:8787
      - 127.0.0.1:4318:4318
    healthcheck:
      test:
        - CMD
        - python
        - -c
        - import http.client as h; c = h.HTTPConnection("127.0.0.1", 8787); c.request("GET", "/readyz"); exit(c.getresponse().status != 200)
      interval: 10s
      start_period: 60s
    depends_on:
      postgres: { condition: service_healthy }
      redis: { condition: service_healthy }
    # At least 15 seconds more than gateway.grace_s.
    stop_grace_period: 45s
    restart: unless-stopped
    read_only: true
    tmpfs: [/tmp]
    cap_drop: [ALL]
    security_opt: ["no-new-privileges:true"]
    ulimits:
      nofile: 65536

  postgres:
    image: postgres:17
    environment:
      POSTGRES_USER: tellwhy
      POSTGRES_PASSWORD: ${POSTGRES_PASSWORD:?set it in .env}
    volumes:
      - postgres:/var/lib/postgresql/data
    healthcheck:
      # Over TCP, because the server that sets the database up listens only on its socket.
      test: [CMD, pg_isready, --host, 127.0.0.1, --username, tellwhy]
      interval: 2s
      retries: 30
    restart: unless-stopped

  redis:
    image: redis:7
    # It holds only the rate limit's counters, which need not outlive it.
    command: [redis-server, --save, ""]
    healthcheck:
      test: [CMD, redis-cli, ping]
      interval: 2s
      retries: 30
    restart: unless-stopped

volumes:
  postgres:
