# Builds the wheels and the image. For a tag, it attaches them to a draft of a GitHub release.
name: Release

on:
  push:
    tags: ["v*"]
  workflow_dispatch:

permissions:
  contents: read

jobs:
  wheels:
    runs-on: ubuntu-24.04
    timeout-minutes: 90
    steps:
      - uses: actions/checkout@v4
      - uses: mamba-org/setup-micromamba@v2
      - run: ./dev wheel
      - name: Check that the tag names the version
        if: github.ref_type == 'tag'
        run: ls build/dist/kernelwire-"${GITHUB_REF_NAME#v}"-*.whl
      - name: Install the wheels, and call a server
        run: |
          python3 -m venv "$RUNNER_TEMP/venv"
          "$RUNNER_TEMP/venv/bin/pip" install build/dist/*.whl
          "$RUNNER_TEMP/venv/bin/python" -c 'import kernelwire as kw; print(kw.serve().server_info())'
      - uses: actions/upload-artifact@v4
        with:
          name: wheels
          path: build/dist/*.whl

  image:
    runs-on: ubuntu-24.04
    timeout-minutes: 90
    steps:
      - uses: actions/checkout@v4
      - name: Build the image
        shell: bash # With pipefail.
        run: |
          version=$(sed -n 's/^__version__ = "\(.*\)"$/\1/p' client/python/kernelwire/__init__.py)
          docker build -f docker/Dockerfile -t "kernelwire:$version" .
          docker run --rm --entrypoint=kernelwire "kernelwire:$version" --help
          docker save "kernelwire:$version" | gzip > "kernelwire-$version-image.tar.gz"
      - uses: actions/upload-artifact@v4
        with:
          name: image
          path: kernelwire-*-image.tar.gz
          compression-level: 0

  release:
    if: github.ref_type == 'tag'
    needs: [wheels, image]
    runs-on: ubuntu-24.04
    timeout-minutes: 15
    permissions:
      contents: write
    steps:
      - uses: actions/download-artifact@v4
        with:
          pattern: "{wheels,image}"
          merge-multiple: true
      - run: gh release create "$GITHUB_REF_NAME" --draft --verify-tag --generate-notes ./*
        env:
          GH_REPO: ${{ github.repository }}
          GH_TOKEN: ${{ github.token }}
