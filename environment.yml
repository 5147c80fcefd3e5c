# conda env create -f environment.yml && conda activate cfxlib
name: cfxlib
channels:
  - conda-forge
  - nodefaults
dependencies:
  - python>=3.11.4,<3.14
  - pip
  - pip:
      - --constraint requirements.lock
      - --editable .[test]  # pyproject.toml is the one list of dependencies
