name: Engine wheel
description: Build one engine wheel into dist, and keep it as the artifact wheel-NAME.

inputs:
  name:
    description: Tells it from the other wheels.
    required: true
  options:
    description: For tools.engine_wheel.
    required: false

runs:
  using: composite
  steps:
    - uses: actions/setup-python@v5
      with:
        python-version: "3.11"
    - uses: actions/setup-node@v4
      with:
        node-version: 22
    - if: contains(inputs.options, '--vulkan')
      shell: bash
      run: |
        sudo apt-get update
        sudo apt-get install -y glslc libvulkan-dev spirv-headers g++-mingw-w64-x86-64-posix
    - shell: bash
      env:
        OPTIONS: ${{ inputs.options }}
      run: |
        pip install . wheel
        read -ra options <<< "$OPTIONS"
        python -m tools.engine_wheel dist "${options[@]}"
    - uses: actions/upload-artifact@v4
      with:
        name: wheel-${{ inputs.name }}
        path: dist/*.whl
