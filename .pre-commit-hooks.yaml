- id: tellwhy-lint
  name: tellwhy lint
  description: No 502s, raw error bodies, cross-tier imports or secrets in telemetry.
  entry: tellwhy-lint --force-exclude
  language: python
  # pre-commit always runs `pip install .` in the root. `--no-deps` keeps the gateway's
  # dependencies out, so the linter's own are repeated from lint_rules/pyproject.toml.
  additional_dependencies:
    - --no-deps
    - ./lint_rules
    - click>=8.4
    - msgspec>=0.21
    - pathspec>=1.0
    - tree-sitter>=0.25,!=0.26.0
    - tree-sitter-javascript>=0.25
    - tree-sitter-python>=0.25
    - tree-sitter-typescript>=0.23
  # Custom rules can name any text file. One process reads all, so imports are followed once.
  types: [text]
  require_serial: true
