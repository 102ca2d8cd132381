# The checks of .ci/run, with the same pinned tools. Install with: pre-commit install
default_install_hook_types: [pre-commit, pre-push]
repos:
  - repo: local
    hooks:
      - id: lint
        name: ruff, mypy and import-linter
        entry: make lint
        language: system
        pass_filenames: false
        stages: [pre-commit]
      - id: test
        name: tests
        entry: make test
        language: system
        pass_filenames: false
        always_run: true
        stages: [pre-push]
