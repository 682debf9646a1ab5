FROM python:3.11-slim AS build
WORKDIR /src
COPY pyproject.toml README.md ci/constraints.txt ./
COPY telemetry telemetry
COPY services services
COPY lint_rules lint_rules
RUN python -m venv /opt/tellwhy \
    && /opt/tellwhy/bin/pip install --no-cache-dir --constraint constraints.txt ".[postgres,redis,grpc,posthog,apprise]"

FROM python:3.11-slim
# The home folder is where a store on SQLite goes: set data_dir to it, and mount a volume there.
RUN useradd --uid 10001 --no-log-init --create-home --home-dir /var/lib/tellwhy tellwhy
COPY --from=build /opt/tellwhy /opt/tellwhy
ENV PATH=/opt/tellwhy/bin:$PATH
# Commands look for tellwhy.toml here. Mount the folder, not the file, or an edit may not be seen.
WORKDIR /etc/tellwhy
# A number, so that Kubernetes can verify runAsNonRoot.
USER 10001
EXPOSE 8787 4318
ENTRYPOINT ["tellwhy"]
CMD ["serve"]
