# The tools are those that `make lint` installs, so their versions stand only in pyproject.toml.
repos:
  - repo: local
    hooks:
      - id: tools
        name: install the linters
        entry: make --silent .venv/lint
        language: system
        pass_filenames: false
      - id: ruff-check
        name: ruff check
        entry: .venv/bin/ruff check --fix
        language: system
        types: [python]
      - id: ruff-format
        name: ruff format
        entry: .venv/bin/ruff format
        language: system
        types: [python]
      - id: clang-format
        name: clang-format
        entry: .venv/bin/clang-format -i
        language: system
        files: \.(h|cpp|cuh|cu)$
