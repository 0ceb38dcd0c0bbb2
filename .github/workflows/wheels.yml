# Builds a manylinux wheel for each Python that pyproject.toml names under [tool.cibuildwheel].
name: Wheels

on:
  push:
    tags: ["v*"]
  workflow_dispatch:

permissions:
  contents: read

jobs:
  wheels:
    runs-on: ubuntu-24.04
    steps:
      - uses: actions/checkout@v6
        with:
          persist-credentials: false
      - run: pipx run --spec 'cibuildwheel>=4.4,<5' cibuildwheel --output-dir dist
      - name: Set softhca up from one of the wheels
        uses: ./
        with:
          wheels: dist
      - name: Run a server and its client on two nodes
        run: softhca pair -- ibv_rc_pingpong
      - uses: actions/upload-artifact@v6
        with:
          name: wheels
          path: dist/*.whl
