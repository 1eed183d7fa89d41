# The tools come from .venvs/dev, so they have the versions that CI uses.
default_install_hook_types: [pre-commit, pre-push]
repos:
  - repo: local
    hooks:
      - id: ruff-check
        name: ruff check
        entry: bash -c '"$(scripts/env dev)/bin/ruff" check --fix "$@"' --
        language: system
        types: [python]
        require_serial: true
        stages: [pre-commit]
      - id: ruff-format
        name: ruff format
        entry: bash -c '"$(scripts/env dev)/bin/ruff" format "$@"' --
        language: system
        types: [python]
        require_serial: true
        stages: [pre-commit]
      - id: lint
        name: scripts/lint
        entry: scripts/lint
        language: script
        pass_filenames: false
        always_run: true
        stages: [pre-push]
