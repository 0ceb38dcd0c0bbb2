name: Set up softhca
description: Installs Python, the RDMA libraries and softhca, an InfiniBand cluster in software, on an Ubuntu runner.

inputs:
  python-version:
    description: The Python that gets softhca. Later steps find it as `python`.
    default: "3.13"
  wheels:
    description: A folder that holds a wheel of softhca for that Python. Without it, softhca is compiled.
    default: ""
  packages:
    description: More Ubuntu packages to install, such as `opensm infiniband-diags`.
    default: ""

runs:
  using: composite
  steps:
    - uses: actions/setup-python@v6
      with:
        python-version: ${{ inputs.python-version }}

    - name: Install the RDMA libraries
      shell: bash
      env:
        PACKAGES: ${{ inputs.packages }}
      run: |
        read -ra names <<<"${PACKAGES//$'\n'/ }"
        "$GITHUB_ACTION_PATH/scripts/install-packages" ibverbs-providers ibverbs-utils "${names[@]}"

    - name: Compile and install softhca
      if: inputs.wheels == ''
      shell: bash
      run: |
        "$GITHUB_ACTION_PATH/scripts/install-packages" gcc libc6-dev
        python -m pip install "$GITHUB_ACTION_PATH"

    # pip chooses the wheel without an index, because a package of this name on PyPI would not be ours.
    - name: Install softhca from a wheel
      if: inputs.wheels != ''
      shell: bash
      env:
        WHEELS: ${{ inputs.wheels }}
      run: |
        chosen=$(mktemp -d)
        python -m pip download --no-index --no-deps --find-links "$WHEELS" --dest "$chosen" softhca
        python -m pip install "$chosen"/*.whl

    - name: Check the installation
      shell: bash
      run: softhca doctor
