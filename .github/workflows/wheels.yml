# docs/install.md says which of these have ever run.
name: wheels

on:
  workflow_dispatch:
  push:
    tags: ["v*"]

permissions:
  contents: read

jobs:
  linux:
    strategy:
      fail-fast: false
      matrix:
        os: [ubuntu-24.04, ubuntu-24.04-arm]
    runs-on: ${{ matrix.os }}
    steps:
      - uses: actions/checkout@v4
      - uses: mamba-org/setup-micromamba@v2
      - run: sudo apt-get update && sudo apt-get install -y glslc mesa-vulkan-drivers python3-venv
      - if: runner.arch == 'X64'
        run: |
          sudo apt-get install -y --no-install-recommends g++-aarch64-linux-gnu qemu-user
          make check-wheels
      - if: runner.arch == 'ARM64'
        run: |
          make wheels
          python3 -m venv "$RUNNER_TEMP/environment"
          "$RUNNER_TEMP/environment/bin/pip" install --only-binary :all: dist/*.whl
          "$RUNNER_TEMP/environment/bin/python" -I scripts/try_installed.py --backend cpu
          "$RUNNER_TEMP/environment/bin/python" -I scripts/try_installed.py --backend vulkan
      - uses: actions/upload-artifact@v4
        with:
          name: ${{ matrix.os }}
          path: dist/*

  others:
    strategy:
      fail-fast: false
      matrix:
        os: [macos-15, windows-2022]
    runs-on: ${{ matrix.os }}
    steps:
      - uses: actions/checkout@v4
      - if: runner.os == 'macOS'
        run: brew install shaderc spirv-headers vulkan-headers vulkan-loader
      - if: runner.os == 'Windows'
        shell: pwsh
        env:
          VERSION: 1.4.313.2
        run: |
          curl.exe --fail --location --output "$env:RUNNER_TEMP\sdk.exe" `
            "https://sdk.lunarg.com/sdk/download/$env:VERSION/windows/vulkansdk-windows-X64-$env:VERSION.exe"
          Start-Process -Wait "$env:RUNNER_TEMP\sdk.exe" "--accept-licenses --default-answer --confirm-command install"
          Add-Content $env:GITHUB_ENV "VULKAN_SDK=C:\VulkanSDK\$env:VERSION"
      - uses: pypa/cibuildwheel@v3.2.1
        env:
          GGNET_VULKAN: "1"
          MACOSX_DEPLOYMENT_TARGET: "14.0"
          # One wheel serves every Python from 3.11.
          CIBW_BUILD: cp311-macosx_arm64 cp311-win_amd64
          CIBW_BEFORE_BUILD_WINDOWS: pip install delvewheel
          # The Vulkan loader belongs to the user's driver.
          CIBW_REPAIR_WHEEL_COMMAND_MACOS: delocate-wheel --exclude libvulkan -w {dest_dir} {wheel}
          CIBW_REPAIR_WHEEL_COMMAND_WINDOWS: >-
            delvewheel repair --analyze-existing --ignore-existing --exclude vulkan-1.dll -w {dest_dir} {wheel}
          CIBW_TEST_COMMAND: python -I {project}/scripts/try_installed.py --backend cpu
      - uses: actions/upload-artifact@v4
        with:
          name: ${{ matrix.os }}
          path: wheelhouse/*.whl
