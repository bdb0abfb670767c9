name: CI

on:
  push:
    branches: [main]
    tags: ["v*"]
  pull_request:
  workflow_dispatch:

permissions:
  contents: read

jobs:
  test:
    runs-on: ubuntu-24.04
    timeout-minutes: 45
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"
      - name: Free the disk that PyTorch's wheels need
        run: sudo rm -rf /usr/local/lib/android /usr/share/dotnet
      - run: sudo apt-get update && sudo apt-get install -y ccache
      - uses: actions/cache@v4
        with:
          path: ~/.cache/ccache
          key: ccache-${{ hashFiles('plugins/**', 'cmake/**') }}
          restore-keys: ccache-
      - run: bash .ci/run

  wheel:
    if: github.event_name != 'pull_request'
    # The wheel serves systems whose C library is no older than this one's.
    runs-on: ubuntu-22.04
    timeout-minutes: 120
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"
      - run: bash .ci/wheel
      - uses: actions/upload-artifact@v4
        with:
          name: wheel
          path: dist/*.whl
