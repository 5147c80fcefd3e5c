format: jb-book
root: book/welcome
parts:
  - caption: Before you start
    chapters:
      - file: book/notation
  - caption: The course
    numbered: 1
    chapters:
      - glob: chapters/[0-9]*
  - caption: In class
    chapters:
      - file: book/teaching
      - file: book/solutions
        sections:
          - glob: chapters/solutions/*
  - caption: Reference
    chapters:
      - file: book/choosing
      - file: book/reference/running
      - file: book/reference/models
      - file: book/reference/audit
      - file: book/reference/extending
      - file: book/reference/graft
      - file: book/reference/cli
      - file: book/reference/api
      - file: book/reference/settings
      - file: book/reference/data
      - file: book/reference/results
      - file: book/reference/claims
      - file: book/reference/limits
      - file: book/reference/architecture
      - file: book/reference/changelog
      - file: book/reference/licences
      - file: book/glossary
      - file: book/bibliography
