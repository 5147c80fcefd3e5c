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
    env:
      CFX_REPOSITORY: ${{ github.server_url }}/${{ github.repository }}
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
          cache: pip
          cache-dependency-path: requirements.lock
      - uses: actions/cache@v4
        with:
          path: ~/.cache/huggingface
          key: models-${{ hashFiles('cfxlib/course/profiles.py') }}
      - run: .ci/run
      - uses: actions/upload-artifact@v4
        with:
          name: notebooks
          path: _build/html/_sources/chapters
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

  # Colab opens notebooks from a repository, and main holds only their Jupytext sources.
  notebooks:
    if: github.event_name != 'pull_request'
    needs: build
    runs-on: ubuntu-latest
    permissions:
      contents: write
    steps:
      - uses: actions/checkout@v4
      - run: git switch --orphan built-notebooks
      - uses: actions/download-artifact@v4
        with:
          name: notebooks
          path: chapters
      - name: Replace the branch of that name
        run: |
          git add chapters
          git -c user.name=github-actions -c user.email=github-actions@users.noreply.github.com \
            commit --message "Build the notebooks of $GITHUB_SHA"
          git push --force origin built-notebooks
