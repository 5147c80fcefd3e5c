name: Test and publish the book

on:
  push:
    branches: [main]
  pull_request:
  workflow_dispatch:
    inputs:
      photos:
        description: Also build the edition on real photos (CUB, for research and education only)
        type: boolean
        default: false

permissions:
  contents: read

concurrency:
  group: book-${{ github.ref }}
  cancel-in-progress: true

jobs:
  build:
    runs-on: ubuntu-latest
    timeout-minutes: ${{ inputs.photos && 300 || 60 }}
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
          cache: pip
      - uses: actions/cache@v4
        with:
          path: ~/.cache/huggingface
          key: models-${{ hashFiles('pyproject.toml') }}
      - run: .ci/run
      - name: Keep CUB and the diffusion model that is trained on it
        if: inputs.photos
        uses: actions/cache@v4
        with:
          path: |
            ~/.cache/cfxlib/data
            ~/.cache/cfxlib/models
          key: photos-models-${{ hashFiles('cfxlib/diffusion/training.py') }}
      - name: Build the edition on real photos, under photos/
        if: inputs.photos
        run: |
          mv _build/html _build/demo
          make book PROFILE=photos
          mv _build/html _build/demo/photos
          mv _build/demo _build/html
      - uses: actions/upload-pages-artifact@v3
        with:
          path: _build/html

  publish:
    if: github.event_name != 'pull_request'
    needs: build
    runs-on: ubuntu-latest
    permissions:
      pages: write
      id-token: write
    environment:
      name: github-pages
      url: ${{ steps.pages.outputs.page_url }}
    steps:
      - id: pages
        uses: actions/deploy-pages@v4
