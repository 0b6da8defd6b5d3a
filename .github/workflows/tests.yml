name: Tests

on:
  push:
    branches: [main]
  pull_request:
  schedule:
    - cron: "17 5 * * 1"
  workflow_dispatch:
    inputs:
      comfyui:
        description: A branch, tag or commit of ComfyUI. Empty for the oldest that the pack supports.
        default: master

permissions:
  contents: read

concurrency:
  group: ${{ github.event_name }}-${{ github.ref }}
  cancel-in-progress: true

env:
  # Empty for the oldest ComfyUI, which the test command fetches by itself.
  COMFYUI_REF: ${{ github.event_name == 'schedule' && 'master' || inputs.comfyui }}

jobs:
  test:
    strategy:
      fail-fast: false
      matrix:
        os: [ubuntu-latest, windows-latest, macos-latest]
    runs-on: ${{ matrix.os }}
    timeout-minutes: 90
    defaults:
      run:
        shell: bash
    steps:
      - uses: actions/checkout@v4
        with:
          path: ComfyUI-Nibble
          persist-credentials: false

      # Beside the pack, where its linters do not look.
      - name: Check out a later ComfyUI
        if: env.COMFYUI_REF != ''
        uses: actions/checkout@v4
        with:
          repository: Comfy-Org/ComfyUI
          ref: ${{ env.COMFYUI_REF }}
          path: ComfyUI
          persist-credentials: false

      - name: Test on that ComfyUI
        if: env.COMFYUI_REF != ''
        run: echo "COMFYUI_PATH=$GITHUB_WORKSPACE/ComfyUI" >> "$GITHUB_ENV"

      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"

      # Without NIBBLE_NO_SKIPS: a runner may lack libggml and Chromium, and the simulated GPU needs Linux.
      - name: Lint and test
        working-directory: ComfyUI-Nibble
        run: python scripts/dev.py test -ra
