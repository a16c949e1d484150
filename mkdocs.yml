site_name: clforget
theme: readthedocs
exclude_docs: |
  generate.py
  __pycache__
validation:
  omitted_files: warn
  anchors: warn
nav:
  - index.md
  - tutorial.md
  - choosing.md
  - How to:
      - chat-models.md
      - new-classes.md
      - your-trainer.md
      - compare.md
      - export.md
      - audit.md
      - large-models.md
      - plugins.md
      - avalanche.md
  - Reference:
      - reference/commands.md
      - reference/scenarios.md
      - reference/files.md
      - reference/kinds.md
      - reference/models.md
      - reference/strategies.md
      - reference/metrics.md
      - reference/results.md
      - reference/python.md
      - reference/hooks.md
  - Evidence:
      - measurements.md
      - papers.md
  - development.md
