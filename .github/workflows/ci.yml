name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  test:
    runs-on: ubuntu-latest
    container: python:3.14-bookworm # Debian's Chromium is an ordinary package, where Ubuntu's is a snap
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v4
      - run: .ci/run
