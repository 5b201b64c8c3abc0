site_name: hf-dihcl
nav:
  - index.md
  - Speed up a run:
      - speed-up.md
      - budget.md
      - single-epoch.md
      - streams.md
      - reusing-scores.md
      - models.md
      - command-line.md
      - configuration.md
  - Find wrong labels:
      - wrong-labels.md
      - report.md
  - Mix datasets: syllabus.md
  - Scale out:
      - distributed.md
      - checkpoints.md
  - The method:
      - method.md
      - papers.md
      - examples.md
      - pytorch-loop.md
      - architecture.md
  - benchmarks.md
  - API:
      - api.md
      - reference.md
plugins:
  - mkdocstrings:
      handlers:
        python:
          paths: [src]
          options:
            show_root_heading: true
            show_source: false
            show_bases: false
            show_root_full_path: false
            filters: ["!^_"]
