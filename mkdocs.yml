site_name: skad
theme: readthedocs
exclude_docs: "*.py"
validation:
  omitted_files: warn
  anchors: warn
nav:
  - Quick start: index.md
  - Guide:
      - choosing.md
      - station.md
      - line.md
      - known-anomalies.md
      - inputs.md
      - tables.md
      - labels.md
      - thresholds.md
      - tuning.md
      - backbones.md
      - seeing.md
      - training.md
      - deploying.md
      - command-line.md
      - datasets.md
      - coming-from.md
  - Reference:
      - api.md
      - methods.md
      - benchmarks.md
      - papers.md
      - architecture.md
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            docstring_style: numpy
            docstring_options: { warn_unknown_params: false }
            extensions: [docs/griffe_extension.py]
            heading_level: 3
            show_root_heading: true
            show_source: false
            filters: ["!^_"]
