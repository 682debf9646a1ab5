- id: tellwhy-lint
  name: tellwhy lint
  description: No 502s, raw error bodies, cross-tier imports or secrets in telemetry.
  entry: tellwhy lint --force-exclude
  language: python
  # Custom rules can name any text file. One process reads all, so imports are followed once.
  types: [text]
  require_serial: true
