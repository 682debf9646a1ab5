#!/usr/bin/env bash
# Everything that must hold before a change lands. On Debian, as root, it installs what it needs.
set -euo pipefail
cd "$(dirname "$0")/.."

if ! { command -v chromium && command -v nginx && command -v openssl && command -v redis-server && command -v promtool && command -v prometheus-alertmanager && ls /usr/sbin/pgbouncer /usr/lib/postgresql/*/bin/initdb; } >/dev/null 2>&1; then
  apt-get update -qq
  DEBIAN_FRONTEND=noninteractive apt-get install -qq -y --no-install-recommends \
    chromium nginx openssl pgbouncer postgresql prometheus prometheus-alertmanager redis-server >/dev/null
fi

if ! command -v npm >/dev/null; then
  apt-get update -qq
  DEBIAN_FRONTEND=noninteractive apt-get install -qq -y --no-install-recommends nodejs npm >/dev/null
fi
(cd docs/examples/node && npm install --silent --no-audit --no-fund --ignore-scripts)

recordings=$(mktemp -d)
trap 'rm -rf "$recordings"' EXIT
TELLWHY_TEST_NO_SKIPS=1 TELLWHY_TEST_RECORDINGS=$recordings make test
make check
make lowest

# The same promises, on what the end-to-end tests recorded.
.venv/bin/tellwhy audit "$recordings"/*.log
for config in "$recordings"/*/tellwhy.toml; do
  .venv/bin/tellwhy audit --config "$config"
done
