name: CI

on:
  push:
    branches: [main]
  pull_request:
  # Dependencies are not pinned, so this finds a new release of JAX, Flax or Equinox that breaks a hook.
  schedule:
    - cron: "17 4 * * 1"

permissions:
  contents: read

jobs:
  checks:
    runs-on: ubuntu-latest
    timeout-minutes: 45
    steps:
      - uses: actions/checkout@v4
        with:
          fetch-depth: 0
      # The last version is the default; .ci/run finds the other for the newest JAX.
      - uses: actions/setup-python@v5
        with:
          python-version: |
            3.13
            3.11
      # It tests the report in the runner's Chrome, or installs Chromium, and fails without a browser.
      - run: bash .ci/run
        env:
          SLOW: ${{ github.event_name == 'schedule' && '1' || '' }}

  lowest-versions:
    if: github.event_name == 'schedule'
    runs-on: ubuntu-latest
    timeout-minutes: 30
    steps:
      - uses: actions/checkout@v4
        with:
          fetch-depth: 0
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - run: make test-lowest
