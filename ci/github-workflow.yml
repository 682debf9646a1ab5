# Copy this to .github/workflows/tellwhy.yml, and put in where you get tellwhy from.
name: tellwhy
on: [push, pull_request]
permissions:
  contents: read
jobs:
  lint:
    runs-on: ubuntu-latest
    env:
      TELLWHY_SOURCE: git+https://git.example/you/tellwhy@main#subdirectory=lint_rules
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with:
          python-version: "3.13"
      - run: python -m pip install "$TELLWHY_SOURCE"
      - run: tellwhy-lint --output-format github
